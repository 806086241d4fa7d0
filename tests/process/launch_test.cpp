#include <sched.h>

#include <csignal>
#include <fstream>
#include <set>

#include "base/text.h"
#include "process/jobs.h"
#include "support/expect.h"

namespace heddle::testing::launching {
namespace {

namespace fs = std::filesystem;

std::string scenario(const std::string& arguments, const std::string& variables = "") {
  return with(variables, program("heddle_scenarios") + " " + arguments);
}

/// The job fails, says why, and leaves nobody behind.
void expect_failure(const std::string& command, int status, std::initializer_list<std::string> cause) {
  SCOPED_TRACE(command);
  RunningProgram job(command);
  EXPECT_EQ(job.wait(), status);
  EXPECT_TRUE(contains(job.errors(), cause));
  EXPECT_EQ(occurrences(job.errors(), *cause.begin()), 1) << job.errors();
  EXPECT_EQ(job.reported_pids().size(), 3);
  job.wait_until_all_have_ended();
}

constexpr int kAborted = 128 + SIGABRT;

TEST(ProcessLaunch, TwoJobsRunSideBySide) {
  RunningProgram first(scenario("report"));
  RunningProgram second(scenario("report", "HEDDLE_DEVICES=2 HEDDLE_PRECISION=bf16-mixed"));
  EXPECT_EQ(first.wait(), 0);
  EXPECT_EQ(second.wait(), 0);
  EXPECT_TRUE(contains(first.out(), {"rank 0 of 3", "rank 1 of 3", "rank 2 of 3"}));
  EXPECT_EQ(occurrences(first.out(), "only once"), 1);
  EXPECT_EQ(first.errors(), "");
  EXPECT_TRUE(contains(second.out(), {"rank 1 of 2", "bf16-mixed"}));
  EXPECT_EQ(occurrences(second.errors(), "HEDDLE_DEVICES=2 overrides"), 1);
}

TEST(ProcessLaunch, AnExceptionOnAnyRankEndsTheJob) {
  expect_failure(scenario("throw 0"), kAborted, {"rank 0 threw: the sensor is unplugged"});
  expect_failure(scenario("throw 2"), kAborted, {"rank 2 threw: the sensor is unplugged"});
  expect_failure(scenario("throw-while-others-catch 1"), kAborted, {"rank 1 threw: the sensor is unplugged"});
}

TEST(ProcessLaunch, ACrashIsNamed) {
  expect_failure(scenario("crash 1"), 128 + SIGSEGV, {"rank 1 was killed by signal 11"});
}

TEST(ProcessLaunch, ARankThatLeftIsNamed) {
  expect_failure(scenario("return-early 0"), kAborted, {"rank 0 has returned from main", "scenarios.cpp:"});
  expect_failure(scenario("return-early 1"), kAborted, {"rank 1 has returned from main"});
}

/// The local addresses, in /proc's hexadecimal, of a process's listening TCP sockets.
std::vector<std::string> listeners_of(pid_t pid) {
  std::set<std::string> descriptors;
  for (const auto& entry : fs::directory_iterator(concat("/proc/", pid, "/fd"))) {
    std::error_code closed_meanwhile;
    descriptors.insert(fs::read_symlink(entry, closed_meanwhile));
  }
  std::vector<std::string> addresses;
  for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    std::ifstream lines(table);
    for (std::string line; std::getline(lines, line);) {
      std::istringstream words(line);
      const std::vector<std::string> fields{std::istream_iterator<std::string>(words), {}};
      if (fields[3] == "0A" && descriptors.contains("socket:[" + fields[9] + "]")) addresses.push_back(fields[1]);
    }
  }
  return addresses;
}

TEST(ProcessLaunch, ListensOnLoopbackAtMostAndLeavesNothingWhenRankZeroIsKilled) {
  RunningProgram job(scenario("forever"));
  job.wait_for_output("launched");
  ASSERT_EQ(job.reported_pids().size(), 3);
  const char* backend = std::getenv("HEDDLE_BACKEND");
  for (const pid_t pid : job.reported_pids()) {
    const auto addresses = listeners_of(pid);
    EXPECT_EQ(!addresses.empty(), backend != nullptr && std::string(backend) == "gloo");
    EXPECT_THAT(addresses, ::testing::Each(::testing::StartsWith("0100007F:")));
    std::ifstream mappings(concat("/proc/", pid, "/maps"));
    for (std::string line; std::getline(mappings, line);)
      EXPECT_THAT(line, ::testing::Not(::testing::HasSubstr("/dev/shm")));
  }
  kill(job.reported_pids()[1], SIGSTOP);
  kill(job.pid(), SIGKILL);
  EXPECT_EQ(job.wait(), 128 + SIGKILL);
  job.wait_until_all_have_ended();
}

// These do not depend on the backend.

TEST(ProcessSupervision, AFailureEndsRanksThatAreBusyElsewhere) {
  expect_failure(scenario("throw-while-others-sleep 1"), kAborted, {"rank 1 threw: the sensor is unplugged"});
}

TEST(ProcessSupervision, AFailureAfterRankZeroReturnedStillCounts) {
  expect_failure(scenario("fail-late 2"), 7, {"rank 2 exited with status 7"});
  expect_failure(scenario("fail-late 2", "SCENARIO_IGNORE_SIGCHLD=1"), 7, {"rank 2 exited with status 7"});
}

TEST(ProcessSupervision, AFailureBeforeLaunchIsReported) {
  expect_failure(scenario("report", "SCENARIO_LOCK=lock"), kAborted,
                 {"threw: another process holds the lock", "started once for each rank"});
}

TEST(ProcessSupervision, AServerThatCannotStartTwiceIsToldOfTheOtherLaunch) {
  const ReservedPort port;
  RunningProgram job(scenario("report", "HEDDLE_DEVICES=2 SCENARIO_PORT=" + port.number()));
  EXPECT_NE(job.wait(), 0);
  EXPECT_TRUE(contains(job.errors(), {"Address already in use", "rank 1 exited with status 3",
                                      "started once for each rank", "heddle::launch(options, function)"}));
  RunningProgram later(scenario("fail-late 2"));
  EXPECT_EQ(later.wait(), 7);
  EXPECT_EQ(occurrences(later.errors(), "started once"), 0) << "that rank had passed launch";
}

TEST(ProcessSupervision, RanksInheritNoSocketOfTheProgram) {
  RunningProgram job(scenario("forever", "HEDDLE_BACKEND=shm SCENARIO_PORT=0"));
  job.wait_for_output("launched");
  ASSERT_EQ(job.reported_pids().size(), 3);
  for (const pid_t pid : job.reported_pids()) EXPECT_THAT(listeners_of(pid), ::testing::SizeIs(1)) << "just its own";
  kill(job.pid(), SIGKILL);
  job.wait();
  job.wait_until_all_have_ended();
}

TEST(ProcessSupervision, TheTimeoutNamesTheLateRank) {
  expect_failure(scenario("stall 1", "HEDDLE_TIMEOUT=8"), kAborted, {"rank 1 did not arrive within 8 s"});
}

TEST(ProcessSupervision, RanksStartWhereRankZeroStarted) {
  RunningProgram job("mkdir data && " + scenario("report", "SCENARIO_FOLDER=data"));
  EXPECT_EQ(job.wait(), 0) << job.errors();
}

TEST(ProcessSupervision, ARanksOwnChildrenAreNotRanks) {
  RunningProgram job(scenario("run-other-programs 1"));
  EXPECT_EQ(job.wait(), 0) << job.errors();
  EXPECT_TRUE(contains(job.out(), {"rank 1 of 2", "inner job gave 0"}));
}

TEST(ProcessSupervision, WaitingRanksUseNoCpu) {
  RunningProgram job(scenario("be-late 1"));
  EXPECT_EQ(job.wait(), 0);
  EXPECT_EQ(occurrences(job.out(), "slept"), 2) << job.out();
}

int threads_of_rank_zero(const std::string& variables) {
  RunningProgram job(scenario("report", variables));
  EXPECT_EQ(job.wait(), 0);
  const std::string out = job.out();
  return std::stoi(out.substr(out.find("threads ", out.find("rank 0 of")) + 8));
}

TEST(ProcessSupervision, CpuThreadsAreDividedUnlessTheUserDecides) {
  const int alone = threads_of_rank_zero("HEDDLE_DEVICES=1");
  EXPECT_EQ(threads_of_rank_zero("HEDDLE_DEVICES=2"), std::max(1, alone / 2));
  EXPECT_EQ(threads_of_rank_zero(concat("HEDDLE_DEVICES=2 OMP_NUM_THREADS=", alone)), alone);
  EXPECT_GE(threads_of_rank_zero("HEDDLE_DEVICES=2 HEDDLE_TUNE=0"), alone);
  EXPECT_EQ(threads_of_rank_zero(concat("HEDDLE_DEVICES=1 taskset -c ", sched_getcpu())), 1);
}

/// Two ranks as torchrun would start them, each of which sees the test device that `visible` numbers, or all.
Job train_on_devices(const std::string& visible) {
  const std::string shown = visible.empty() ? "" : "HOSTDEV_VISIBLE_DEVICE=" + visible;
  return {Start::kRankVariables, 2, "LOCAL_WORLD_SIZE=2",
          concat("sh -c '", shown, visible.empty() ? "" : " HEDDLE_DEVICES=2", " exec $0 --accelerator=hostdev ",
                 "--gtest_filter=Streams.ALoggedTensor*' ", program("heddle_tests"))};
}

TEST(ProcessSupervision, RanksMaySeeOneDeviceEachButNotTheSame) {
  train_on_devices("$RANK").expect_success();
  Job sharing = train_on_devices("3");
  for (const int rank : {0, 1}) EXPECT_NE(sharing.program_of(rank).wait(), 0);
  EXPECT_TRUE(contains(sharing.out(), {"[launch] One hostdev device is given to ranks 0, 1", "ranks_per_device"}));
}

TEST(ProcessSupervision, IdleDevicesAreNamedOnce) {
  Job job = train_on_devices("");
  job.expect_success();
  EXPECT_EQ(occurrences(job.errors(), "uses 2 of this node's 4 hostdev devices"), 1) << job.errors();
}

}  // namespace
}  // namespace heddle::testing::launching
