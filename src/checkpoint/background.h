#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "comm/group.h"
#include "launch/background_task.h"

namespace heddle::checkpoint {

/// Runs one job's saves on another thread, one at a time. Its destructor and the rank's end both wait for the save.
class BackgroundSaver {
 public:
  /// Collective. `save` gets a duplicate of `world`, so that its collectives do not mix with the training loop's.
  void start(Group& world, std::function<void(Group&)> save);

 private:
  std::shared_ptr<Group> group_;
  std::optional<BackgroundTask> task_;
};

/// Waits for this rank's saves, and for the process's, since one job may load what another saved. Throws their error.
void finish_background_saves(const Group& world);

}  // namespace heddle::checkpoint
