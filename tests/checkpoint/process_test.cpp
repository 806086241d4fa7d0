#include <fixtures.h>

#include <csignal>
#include <thread>

#include "base/text.h"
#include "checkpoint/folders.h"
#include "process/running_program.h"
#include "support/expect.h"
#include "support/job.h"

namespace heddle::testing {
namespace {

std::string scenario(const std::string& variables, const auto&... arguments) {
  const fs::path program = fs::read_symlink("/proc/self/exe").replace_filename("checkpoint_scenarios");
  return concat("exec env ", variables, " ", program, concat(" ", arguments)...);
}

/// The lines of a run that ends well.
std::multiset<std::string> lines_of(const std::string& command, const std::string& start) {
  RunningProgram job(command);
  EXPECT_EQ(job.wait(), 0) << job.errors();
  std::multiset<std::string> lines;
  std::istringstream text(job.out());
  for (std::string line; std::getline(text, line);) {
    if (line.starts_with(start)) lines.insert(line);
  }
  return lines;
}

TEST(ProcessCheckpoint, ARunStoppedMidEpochEndsBitIdenticalInNewProcesses) {
  for (const std::string strategy : {"ddp", "fsdp"}) {
    const ScratchFolder folder;
    const std::string options = "HEDDLE_PRECISION=16-mixed HEDDLE_STRATEGY=" + strategy;
    const auto skipped = lines_of(scenario(options, "train", folder.path() / "whole", 0), "skipped");
    EXPECT_THAT(skipped.size(), ::testing::AllOf(::testing::Gt(1), ::testing::Lt(10))) << "the loss scale must matter";
    for (const int stop : {2, 9, 0}) lines_of(scenario(options, "train", folder.path() / "stopped", stop), "");
    EXPECT_EQ(bytes_in(folder.path() / "stopped.safetensors"), bytes_in(folder.path() / "whole.safetensors"))
        << strategy;
    EXPECT_GT(fs::file_size(folder.path() / "whole.safetensors"), 500);
  }
}

std::multiset<std::string> every_sample_of(std::initializer_list<int> epochs) {
  std::multiset<std::string> samples;
  for (const int epoch : epochs) {
    for (int sample = 0; sample < 64; ++sample) samples.insert(concat("epoch ", epoch, " sample ", sample));
  }
  return samples;
}

TEST(ProcessCheckpoint, OtherWorldSizesSeeExactlyTheRemainingSamples) {
  const ScratchFolder folder;
  const fs::path path = folder.path() / "checkpoint";
  auto seen = lines_of(scenario("HEDDLE_DEVICES=3 HEDDLE_STRATEGY=fsdp", "train", path, 2), "epoch");
  seen.merge(lines_of(scenario("HEDDLE_DEVICES=1", "train", path, 9), "epoch"));
  seen.merge(lines_of(scenario("HEDDLE_DEVICES=2 HEDDLE_STRATEGY=zero2", "train", path, 0), "epoch"));
  EXPECT_EQ(seen, every_sample_of({0, 1, 2}));
}

// The fixture is `train` on 2 ranks under fsdp and 16-mixed, stopped after step 9. It must never be written again.
TEST(ProcessCheckpoint, FormatOneStillOpensAndResumes) {
  const ScratchFolder folder;
  const fs::path path = folder.path() / "checkpoint";
  fs::copy(fs::path(kFixtures) / "format-1", path);
  const auto seen = lines_of(scenario("HEDDLE_PRECISION=16-mixed", "train", path, 0), "epoch 1");
  EXPECT_EQ(seen.size(), 64 - (3 * 12));

  auto fabric = launch_job();
  const torch::nn::Sequential model(torch::nn::Linear(4, 16), torch::nn::BatchNorm1d(16), torch::nn::Dropout(),
                                    torch::nn::Linear(16, 3));
  int step = 0;
  fabric.load(path, {{"model", model}, {"step", step}}, {.partial = true});
  EXPECT_EQ(step, 9);
  // As Python's safetensors reads them from the fixture's files.
  EXPECT_NEAR(model->parameters()[0].sum().item<double>(), 1.9804106, 1e-5);
  EXPECT_NEAR(model->parameters()[4].sum().item<double>(), 0.5250820, 1e-5);
}

TEST(ProcessCheckpoint, AFaultOnOneRankThrowsOnAllAndLeavesTheOldCheckpoint) {
  for (const auto& [fault, cause] : std::map<std::string, std::string>{{"full", "File too large"},
                                                                       {"no-folder", "do not share the folder"},
                                                                       {"other-folder", "do not share the folder"}}) {
    RunningProgram job(scenario("", "fail", ".", fault) + " | cat");  // a pipe, which the size limit leaves alone
    job.wait();
    EXPECT_TRUE(
        contains(job.out(), {"rank 0 caught", "rank 1 caught", cause, "rank 0 loaded step 1", "rank 1 loaded step 1"}))
        << job.errors();
  }
}

TEST(ProcessCheckpoint, ABackgroundSaveThatFailsAfterMainFailsTheJob) {
  for (const int ranks : {1, 2}) {
    RunningProgram job(scenario(concat("HEDDLE_DEVICES=", ranks), "fail", ".", "full-at-exit"));
    EXPECT_NE(job.wait(), 0);
    EXPECT_TRUE(contains(job.errors(), {"A save in the background failed", "File too large"}));
    job.wait_until_all_have_ended();
  }
}

TEST(ProcessCheckpointSoak, KillsAtRandomMomentsOfASaveLoseNothing) {
  const int kills = std::getenv("HEDDLE_SOAK") != nullptr ? 200 : 6;
  auto fabric = launch_job();
  const ScratchFolder folder;
  std::mt19937 random(1);
  for (int kill_count = 0; kill_count < kills; ++kill_count) {
    const std::string way = std::array{"same-path", "series", "background"}[kill_count % 3];
    const fs::path path = folder.path() / way;
    RunningProgram job(scenario("HEDDLE_STRATEGY=fsdp", "save-forever", path, way));
    job.wait_for_output("saved");
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 50000));
    kill(job.reported_pids().at(random() % 2), SIGKILL);
    ASSERT_NE(job.wait(), 0);
    job.wait_until_all_have_ended();

    const std::string out = job.out();
    const torch::nn::Linear model(512, 512);
    int step = 0;
    int latest = 0;
    for (const std::string& name : names_in(path)) {
      if (name.starts_with('.')) continue;
      fabric.load(path / name, {{"model", model}, {"step", step}}, {.partial = true});
      ASSERT_TRUE(model->weight.eq(step).all().item<bool>() && model->bias.eq(step).all().item<bool>()) << kill_count;
      ASSERT_LE(names_in(path / name).size(), 6) << "leftovers pile up";
      latest = std::max(latest, step);
    }
    ASSERT_GE(latest, std::stoi(out.substr(out.rfind("saved ") + 6))) << kill_count;
    ASSERT_LE(names_in(path).size(), 3) << "leftovers pile up";
  }
}

}  // namespace
}  // namespace heddle::testing
