#include "checkpoint/background.h"

#include <heddle/error.h>

#include <future>
#include <utility>

#include "base/text.h"
#include "comm/mesh.h"
#include "device/selection.h"

namespace heddle::checkpoint {

void BackgroundSaver::start(Group& world, std::function<void(Group&)> save) {
  task_.reset();
  if (!group_) group_ = connect_in_background(world);
  // `save` holds a copy of the state, which the exchange frees as soon as it is written.
  auto run = [group = group_, save = std::move(save)]() mutable {
    adopt_device(group->context().device);
    std::exchange(save, nullptr)(*group);
  };
  auto result = std::make_shared<std::future<void>>(std::async(std::launch::async, std::move(run)));
  task_.emplace(BackgroundTask::Kind::kSave, [result = std::move(result)] {
    try {
      if (result->valid()) result->get();
    } catch (const CheckpointError& error) {
      throw CheckpointError(concat("A save in the background failed. ", error.what()));
    }
  });
}

void finish_background_saves() { BackgroundTask::finish_all(BackgroundTask::Kind::kSave); }

}  // namespace heddle::checkpoint
