#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "comm/group.h"
#include "launch/process_registry.h"

namespace heddle::checkpoint {

/// Runs one job's saves on another thread, one at a time. Its destructor and the process's exit both wait for the save.
class BackgroundSaver {
 public:
  /// Collective. `save` gets a duplicate of `world`, so that its collectives do not mix with the training loop's.
  void start(Group& world, std::function<void(Group&)> save);

 private:
  std::shared_ptr<Group> group_;
  std::optional<BackgroundTask> task_;
};

/// Waits for the saves of every job in this process, since one job may load what another saved. Throws their error.
void finish_background_saves();

}  // namespace heddle::checkpoint
