// `heddle run`'s output, and jobs that are stopped, killed and resumed.

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <random>
#include <thread>

#include "base/text.h"
#include "process/jobs.h"

namespace heddle::testing {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::SizeIs;

const std::string kTrainer = program("heddle_trainer");

TEST(ProcessRun, KeepsLinesWholeAndLogsEachRank) {
  const ScratchFolder logs;
  RunningProgram job(
      with("", heddle_run(concat("--devices 3 --log-dir ", logs.path()), program("heddle_scenarios") + " chatter")));
  EXPECT_EQ(job.wait(), 0);
  for (const char rank : {'0', '1', '2'}) {
    const std::string line = "<" + std::string(40, rank) + ">\n";
    EXPECT_EQ(occurrences(job.out(), line), 50);
    EXPECT_EQ(occurrences(job.errors(), line), 50);
    const std::string log = concat(std::ifstream(logs.path() / concat("rank-", rank, ".log")).rdbuf());
    EXPECT_EQ(occurrences(log, line), 100);
    EXPECT_EQ(occurrences(log, "<"), 100);
    EXPECT_EQ(occurrences(log, "pid "), 1) << "what it printed before launch";
  }
}

TEST(ProcessRun, TakesItsJobWithItWhenKilled) {
  Job job(Start::kHeddleRun, 2, "", program("heddle_scenarios") + " forever");
  ASSERT_GT(job.process_of(1), 0);
  kill(job.program_of(0).pid(), SIGKILL);
  job.program_of(0).wait_until_all_have_ended();
}

void expect_all_to_stop_together(Job& job, int ranks) {
  job.expect_success();
  const std::vector<std::string> steps = texts_after(" stopped at step ", job.out());
  ASSERT_THAT(steps, SizeIs(ranks));
  EXPECT_THAT(steps, Each(steps[0]));
}

TEST(ProcessPreemption, ASignalToAnyRankStopsAllAtOneStep) {
  struct Case {
    Start start;
    int rank;
    int signal;
    const char* variables;
  };
  for (const Case each :
       {Case{Start::kByItself, 0, SIGINT, "HEDDLE_TENSOR_PARALLEL=2"},
        Case{Start::kRankVariables, 1, SIGUSR1, "HEDDLE_STRATEGY=fsdp"}, Case{Start::kTwoNodes, 1, SIGTERM, ""}}) {
    Job job(each.start, 2, each.variables, kTrainer);
    job.program_of(0).wait_for_output("step 10 ");
    kill(job.process_of(each.rank), each.signal);
    expect_all_to_stop_together(job, 2);
  }
}

TEST(ProcessPreemption, OneCtrlCIsNotCountedTwiceAndStartsNothingAgain) {
  Job job(Start::kHeddleRun, 2, "", "--max-restarts 1 " + kTrainer);
  job.program_of(0).wait_for_output("step 10 ");
  for (const pid_t process : {job.program_of(0).pid(), job.process_of(0), job.process_of(1)}) kill(process, SIGINT);
  expect_all_to_stop_together(job, 2);
}

TEST(ProcessPreemption, ALoopThatNeverAsksIsEnded) {
  Job job(Start::kHeddleRun, 2, "", "--max-restarts 1 " + program("heddle_scenarios") + " forever");
  job.program_of(0).wait_for_output("launched");
  kill(job.program_of(0).pid(), SIGTERM);
  EXPECT_EQ(job.program_of(0).wait(), 128 + SIGTERM);
  job.program_of(0).wait_until_all_have_ended();
  EXPECT_EQ(occurrences(job.out(), "launched"), 1);
  EXPECT_EQ(occurrences(job.errors(), "failed"), 0) << job.errors();
}

TEST(ProcessPreemption, ASecondCtrlCEndsALoopThatGoesOn) {
  Job job(Start::kByItself, 2, "", program("heddle_scenarios") + " defy-the-stop");
  RunningProgram& first = job.program_of(0);
  first.wait_for_output("asking");
  kill(first.pid(), SIGINT);
  first.wait_for_output("asked to stop");
  kill(first.pid(), SIGINT);
  EXPECT_EQ(first.wait(), 128 + SIGINT);
  first.wait_until_all_have_ended();
}

TEST(ProcessPreemption, AnExampleResumesAfterAKillAndSavesWhenAskedToStop) {
  const ScratchFolder folder;
  Job job(Start::kHeddleRun, 2, "",
          concat("--max-restarts 1 sh -c 'echo rank 0 is $$; exec ", program("iris"),
                 " --accelerator cpu --epochs 100000000 --checkpoints ", folder.path(), "'"));
  const auto wait_for_checkpoint_after = [&](int step) {
    for (int look = 0; look < 6000; ++look, std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
      for (const auto& entry : std::filesystem::directory_iterator(folder.path())) {
        const std::string name = entry.path().filename();
        if (name.starts_with("step-") && std::stoi(name.substr(5)) > step + 100) return;
      }
    }
    FAIL() << job.errors();
  };
  wait_for_checkpoint_after(0);
  kill(job.process_of(0), SIGKILL);
  job.program_of(0).wait_for_output("resumed from ");
  wait_for_checkpoint_after(std::stoi(texts_after("step-", job.out()).at(0)) + 100);
  kill(job.program_of(0).pid(), SIGTERM);
  job.expect_success();
  EXPECT_TRUE(std::filesystem::is_directory(texts_after("stopped, and saved to ", job.out()).at(0)));
}

TEST(ProcessPreemption, SixteenRanksStartTrainAndStop) {
  Job job(Start::kHeddleRun, 16, "", kTrainer);
  job.program_of(0).wait_for_output("step 100 ");
  kill(job.process_of(11), SIGTERM);
  expect_all_to_stop_together(job, 16);
  EXPECT_LT(std::stod(texts_after("step 100 loss ", job.out())[0]), 0.5) << "chance is ln 4";
}

TEST(ProcessRestartSoak, KillsLeaveNoTraceInTheWeights) {
  const bool soak = std::getenv("HEDDLE_SOAK") != nullptr;
  const int kills = soak ? 20 : 2;
  const int ranks = soak ? 4 : 2;
  constexpr int kStepsBetweenKills = 30;
  const std::string steps = concat("TRAINER_STEPS=", (kills + 1) * kStepsBetweenKills);
  for (const Start start : {Start::kHeddleRun, Start::kTwoNodes}) {
    const std::string settings = steps + (start == Start::kTwoNodes ? " HEDDLE_STRATEGY=fsdp" : "");
    Job undisturbed(start, ranks, settings, kTrainer);
    undisturbed.expect_success();
    const std::vector<std::string> expected = texts_after("weights ", undisturbed.out());
    ASSERT_THAT(expected, SizeIs(ranks));

    const ScratchFolder folder;
    const unsigned seed = std::random_device()();
    SCOPED_TRACE(concat("seed ", seed));
    std::mt19937 random(seed);
    Job job(start, ranks,
            concat(settings, " TRAINER_CHECKPOINTS=", folder.path(), " TRAINER_GATE=", folder.path() / "gate"),
            concat("--max-restarts ", kills, " ", kTrainer));
    for (int attempt = 1; attempt <= kills; ++attempt) {
      const int victim = static_cast<int>(random() % ranks);
      for (int rank = 0; rank < ranks; ++rank)
        job.program_of(rank).wait_for_output(concat("rank ", rank, " is "), attempt);
      // Most kills come in mid-training, and the rest while the job loads its checkpoint.
      if (attempt == 1 || random() % 4 != 0)
        job.program_of(0).wait_for_output(concat("step ", attempt * kStepsBetweenKills, " "));
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 20000));
      ASSERT_EQ(kill(job.process_of(victim), SIGKILL), 0);
    }
    job.program_of(0).wait_for_output("rank 0 is ", kills + 1);
    std::ofstream(folder.path() / "gate").put('\n');
    job.expect_success();
    EXPECT_THAT(job.errors(), HasSubstr(concat("Restart ", kills, " of ", kills)));
    EXPECT_EQ(occurrences(job.out(), "step 10 "), 1) << "it resumed, and did not start over";
    EXPECT_EQ(texts_after("weights ", job.out()), expected);
  }
}

}  // namespace
}  // namespace heddle::testing
