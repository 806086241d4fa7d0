#include "checkpoint/background.h"

#include <heddle/error.h>

#include <future>
#include <utility>

#include "base/text.h"
#include "comm/mesh.h"
#include "compat/thread_limit.h"
#include "device/selection.h"
#include "launch/process_registry.h"

namespace heddle::checkpoint {

void BackgroundSaver::start(Group& world, std::function<void(Group&)> save) {
  task_.reset();
  if (!group_) group_ = connect_in_background(world);
  // `save` holds a copy of the state, which the exchange frees as soon as it is written.
  auto run = [group = group_, save = std::move(save), threads = ThreadLimit()]() mutable {
    threads.inherit();
    adopt_device(group->context().device);
    std::exchange(save, nullptr)(*group);
  };
  auto result = std::make_shared<std::future<void>>(std::async(std::launch::async, std::move(run)));
  auto finish = [result = std::move(result)] {
    try {
      if (result->valid()) result->get();
    } catch (const CheckpointError& error) {
      throw CheckpointError(concat("A save in the background failed. ", error.what()));
    }
  };
  task_.emplace(BackgroundTask::Kind::kSave, std::move(finish), world.context().tasks);
}

void finish_background_saves(const Group& world) {
  if (const auto& own = world.context().tasks) own->finish(BackgroundTask::Kind::kSave);
  tasks_of_process()->finish(BackgroundTask::Kind::kSave);
}

}  // namespace heddle::checkpoint
