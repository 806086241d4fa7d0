#include "launch/process_registry.h"

#include "launch/background_task.h"
#include "support/expect.h"
#include "support/job.h"
#include "support/scratch_folder.h"

namespace heddle::testing {
namespace {

TEST(UnitProcessRegistry, FinishesOnlyTasksOfTheGivenKind) {
  int saves = 0;
  int logs = 0;
  {
    const BackgroundTask save(BackgroundTask::Kind::kSave, [&] { ++saves; });
    const BackgroundTask logging(BackgroundTask::Kind::kLogging, [&] { ++logs; });
    tasks_of_process()->finish(BackgroundTask::Kind::kSave);
    EXPECT_EQ(std::pair(saves, logs), std::pair(1, 0));
  }
  tasks_of_process()->finish(BackgroundTask::Kind::kSave);
  EXPECT_EQ(std::pair(saves, logs), std::pair(2, 1)) << "once more in each destructor, and never after it";
}

TEST(UnitProcessRegistry, ASecondFabricLoadsWhatTheFirstSavedInTheBackground) {
  const ScratchFolder folder;
  for (const bool first_lives : {true, false}) {
    const auto path = folder.path() / (first_lives ? "lives" : "ended");
    torch::Tensor saved = torch::arange(1 << 22);
    torch::Tensor loaded = torch::zeros_like(saved);
    auto second = launch_job();
    std::optional<Fabric> first = launch_job();
    first->save(path, {{"values", saved}}, {.background = true});
    if (!first_lives) first.reset();
    second.load(path, {{"values", loaded}});
    EXPECT_TRUE(loaded.equal(saved));
  }
}

TEST(UnitProcessRegistry, TheErrorOfADestroyedFabricsSaveIsThrownOnce) {
  int step = 1;
  launch_job().save("/dev/null/checkpoint", {{"step", step}}, {.background = true});
  auto second = launch_job();
  EXPECT_TRUE(throws<CheckpointError>([&] { second.finish_saving(); }, {"A save in the background failed"}));
  EXPECT_NO_THROW(second.finish_saving());
}

}  // namespace
}  // namespace heddle::testing
