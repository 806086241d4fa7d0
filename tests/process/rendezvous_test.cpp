#include <csignal>

#include "base/text.h"
#include "process/jobs.h"

namespace heddle::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

class ProcessRendezvous : public ::testing::Test {
 protected:
  [[nodiscard]] std::string rank(int own, int ranks, const std::string& variables = "",
                                 const std::string& scenario = "report") const {
    return with(concat("HEDDLE_DEVICES=auto MASTER_ADDR=127.0.0.1 MASTER_PORT=", port_.number(), " RANK=", own,
                       " WORLD_SIZE=", ranks, " ", variables),
                program("heddle_scenarios") + " " + scenario);
  }

  void expect_failure(RunningProgram& process, const std::string& reason) const {
    EXPECT_NE(process.wait(), 0);
    EXPECT_THAT(process.errors(), AllOf(HasSubstr("127.0.0.1:" + port_.number()), HasSubstr(reason)));
  }

  ReservedPort port_;
};

TEST_F(ProcessRendezvous, NamesTheAddressAndTheMissingRanks) {
  RunningProgram third(rank(2, 9));
  third.wait_for_output("pid");
  RunningProgram first(rank(0, 9, "HEDDLE_TIMEOUT=3"));
  for (RunningProgram* process : {&first, &third}) expect_failure(*process, "ranks 1, 3-8 did not come within 3 s");
}

TEST_F(ProcessRendezvous, NamesAnAbsentRankZero) {
  RunningProgram alone(rank(1, 2, "HEDDLE_TIMEOUT=1"));
  expect_failure(alone, "rank 0 (Connection refused) did not come");
}

TEST_F(ProcessRendezvous, NamesAPortInUse) {
  port_.listen();
  RunningProgram first(rank(0, 2));
  RunningProgram second(rank(1, 2, "HEDDLE_WATCHDOG=1"));
  expect_failure(first, "Address already in use");
  expect_failure(second, "some other program has the port");
}

TEST_F(ProcessRendezvous, NamesARankThatDiesOrStopsDuringIt) {
  struct Case {
    int victim;
    int signal;
    const char* reason;
  };
  for (const auto [victim, signal, reason] : {Case{1, SIGKILL, "died or gave up while rank 2"},
                                              Case{0, SIGKILL, "rank 0 died"}, Case{0, SIGSTOP, "rank 0 is stopped"}}) {
    RunningProgram second(rank(1, 3, "HEDDLE_WATCHDOG=2"));
    second.wait_for_output("pid");
    RunningProgram first(rank(0, 3, "HEDDLE_WATCHDOG=1"));
    first.wait_for_errors("for rank 2,");
    kill((victim == 0 ? first : second).pid(), signal);
    expect_failure(victim == 0 ? second : first, reason);
  }
}

TEST_F(ProcessRendezvous, TurnsStrangersAwayAndGoesOn) {
  RunningProgram first(rank(0, 2, "HEDDLE_JOB_ID=ours", "wait-for-a-signal"));
  RunningProgram other_job(rank(1, 2, "HEDDLE_JOB_ID=theirs"));
  RunningProgram other_size(rank(1, 3, "HEDDLE_JOB_ID=ours"));
  expect_failure(other_job, "belongs to another job");
  expect_failure(other_size, "counts 3 ranks");
  RunningProgram(concat("exec bash -c 'echo GET / HTTP/1.0 >/dev/tcp/127.0.0.1/", port_.number(), "'")).wait();

  RunningProgram second(rank(1, 2, "HEDDLE_JOB_ID=ours", "wait-for-a-signal"));
  first.wait_for_output("asleep");
  RunningProgram twin(rank(1, 2, "HEDDLE_JOB_ID=ours"));
  expect_failure(twin, "already has a rank 1");
  kill(first.pid(), SIGUSR2);
  EXPECT_EQ(first.wait(), 0) << first.errors();
  EXPECT_EQ(second.wait(), 0) << second.errors();
}

TEST_F(ProcessRendezvous, ACountThatOnlyItRevealsIsChecked) {
  RunningProgram first(rank(0, 2, "HEDDLE_DEVICES=3"));
  RunningProgram second(rank(1, 2, "HEDDLE_DEVICES=3"));
  EXPECT_NE(first.wait(), 0);
  EXPECT_NE(second.wait(), 0);
  EXPECT_THAT(first.errors() + second.errors(), HasSubstr("devices = 3, but the job from RANK and WORLD_SIZE has 2"));
}

// Hosts of unequal size whose ranks are not consecutive, as Slurm's cyclic distribution makes them.
TEST_F(ProcessRendezvous, CollectivesAreRightOnUnevenHosts) {
  std::vector<std::unique_ptr<RunningProgram>> tasks;
  for (const int task : {0, 1, 2}) {
    const std::string variables = concat("HEDDLE_DEVICES=auto MASTER_PORT=", port_.number(),
                                         " SLURM_STEP_NODELIST='127.0.0.[1-2]' SLURM_STEP_NUM_NODES=2 ",
                                         "SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=", task, " SLURM_NODEID=", task % 2);
    tasks.push_back(std::make_unique<RunningProgram>(
        with(variables,
             program("heddle_tests") + " --gtest_brief=1 --gtest_filter='Collectives.*:Disagreement.*:Backend.*'")));
  }
  Job job(std::move(tasks), 3);
  job.expect_success();
  EXPECT_EQ(occurrences(job.out(), "[  PASSED  ]"), 3) << job.out();
}

}  // namespace
}  // namespace heddle::testing
