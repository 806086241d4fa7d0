// Shared memory has no name here, so none is left once no process is: launch_test.cpp checks that.

#include <sys/ptrace.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>
#include <list>

#include "base/text.h"
#include "process/jobs.h"

namespace heddle::testing {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::SizeIs;

constexpr const char* kShortWatchdog = "HEDDLE_WATCHDOG=3";

std::string scenario(const std::string& arguments) { return program("heddle_scenarios") + " " + arguments; }

struct Victim {
  Start start;
  int ranks;
  int rank;
};

/// Each rank of each kind of job in a soak. Otherwise those that are watched in different ways.
std::vector<Victim> victims() {
  if (std::getenv("HEDDLE_SOAK") == nullptr) {
    return {{Start::kByItself, 2, 0},      {Start::kHeddleRun, 2, 1}, {Start::kRankVariables, 2, 0},
            {Start::kRankVariables, 2, 1}, {Start::kTwoNodes, 2, 0},  {Start::kTwoNodes, 4, 3}};
  }
  std::vector<Victim> all;
  for (const Start start : {Start::kByItself, Start::kHeddleRun, Start::kTwoNodes, Start::kRankVariables}) {
    for (int rank = 0; rank < 4; ++rank) all.push_back({start, 4, rank});
  }
  return all;
}

/// Signals each victim in a job of its own. Three jobs run at a time, as most of a test is waiting.
void strike(int signal, const std::vector<Victim>& targets, std::initializer_list<std::string> cause) {
  for (std::size_t first = 0; first < targets.size(); first += 3) {
    const auto batch = std::span(targets).subspan(first, std::min<std::size_t>(3, targets.size() - first));
    std::list<Job> jobs;
    for (const Victim& victim : batch) {
      const Job& job = jobs.emplace_back(victim.start, victim.ranks, kShortWatchdog, scenario("forever"));
      job.program_of(0).wait_for_output("launched");
      kill(job.process_of(victim.rank), signal);
    }
    for (const Victim& victim : batch) {
      SCOPED_TRACE(concat("start ", static_cast<int>(victim.start), ", rank ", victim.rank));
      jobs.front().expect_failure(cause, victim.start == Start::kTwoNodes ? 2 : 1);
      for (const std::string& text : texts_after("The job failed: ", jobs.front().errors())) {
        // With no other rank on its host, only heddle run is left to speak of it.
        EXPECT_TRUE(text.starts_with(concat("rank ", victim.rank, " ")) ||
                    text.starts_with(program("heddle_scenarios")))
            << text;
      }
      jobs.pop_front();
    }
  }
}

TEST(ProcessFaultSoak, AKilledRankIsNamed) { strike(SIGKILL, victims(), {"killed"}); }

TEST(ProcessFaultSoak, AStoppedRankIsNamedWithWhereTheOthersWait) {
  std::vector<Victim> targets = victims();
  std::erase_if(targets, [](const Victim& victim) { return victim.start == Start::kTwoNodes && victim.ranks == 2; });
  // Its own node can say nothing of the others, and heddle run must end it.
  Job alone(Start::kTwoNodes, 2, kShortWatchdog, scenario("forever"));
  alone.program_of(0).wait_for_output("launched");
  kill(alone.process_of(1), SIGSTOP);
  strike(SIGSTOP, targets, {"stopped", "3 s (the watchdog option)", ": waiting in all_reduce", "scenarios.cpp:"});
  alone.expect_failure({"failed: rank 1 ", "stopped"}, 2);
}

TEST(ProcessFault, RanksThatAreKilledOrStoppedDuringStartUpAreNamed) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    std::list<Job> jobs;
    for (const int rank : {0, 1}) {
      const Job& job =
          jobs.emplace_back(Start::kByItself, 3, concat(kShortWatchdog, " SCENARIO_HOLD=1"), scenario("forever"));
      job.program_of(0).wait_for_output("held");
      // Rank 0 is inside launch by now, and the held rank has yet to call it.
      kill(rank == 0 ? job.program_of(0).pid() : std::stoi(texts_after("held ", job.out())[0]), signal);
    }
    const std::string fate = signal == SIGKILL ? "killed" : "stopped";
    jobs.front().expect_failure({"failed: rank 0 ", fate});
    jobs.back().expect_failure({fate});
    EXPECT_THAT(jobs.back().errors(), ::testing::ContainsRegex("failed: rank [12] "));
  }
}

TEST(ProcessFault, AnExceptionOnOneNodeIsTheCauseOnBoth) {
  Job(Start::kTwoNodes, 4, "", scenario("throw 3")).expect_failure({"rank 3 on ", "threw: the sensor is unplugged"}, 2);
}

TEST(ProcessFault, ALateFailureFailsEveryNode) {
  Job(Start::kTwoNodes, 2, "", scenario("fail-late 0")).expect_failure({"rank 0 on ", "exited with status 7"}, 2);
}

/// Every rank catches the error and prints it.
void expect_all_to_hear(Job& job, int ranks, std::initializer_list<std::string> parts, int announcements = 1) {
  job.expect_failure(parts, announcements);
  const std::vector<std::string> errors = texts_after("caught: ", job.out());
  EXPECT_THAT(errors, SizeIs(ranks));
  for (const std::string& part : parts) EXPECT_THAT(errors, Each(HasSubstr(part)));
}

TEST(ProcessFault, EveryMismatchIsListedOnEveryRank) {
  Job shape(Start::kByItself, 2, "", scenario("other-shape 1"));
  Job dtype(Start::kRankVariables, 2, "", scenario("other-dtype 1"));
  Job line(Start::kHeddleRun, 2, "", scenario("other-line 1"));
  expect_all_to_hear(shape, 2,
                     {"rank 0: all_reduce (sum) of Float[2] at ", "rank 1: all_reduce (sum) of Float[3] at "});
  expect_all_to_hear(dtype, 2, {"Float[2]", "Int[2]", "scenarios.cpp:"});
  expect_all_to_hear(line, 2, {"rank 0: all_reduce", "rank 1: all_reduce", "CallSite"});

  Job save(Start::kTwoNodes, 2, "", scenario("save-during-backward 1"));
  Job loop(Start::kByItself, 2, "", scenario("leave-the-loop 1"));
  expect_all_to_hear(save, 2, {"rank 0: the end of backward", "rank 1: save", "scenarios.cpp:"}, 2);
  expect_all_to_hear(loop, 2, {"rank 0: the end of backward", "rank 1: barrier at "});
}

TEST(ProcessFault, RanksThatWaitInDifferentGroupsAreListed) {
  Job job(Start::kTwoNodes, 4, "HEDDLE_TENSOR_PARALLEL=2", scenario("save-during-backward 1"));
  expect_all_to_hear(job, 4, {"different calls", "rank 3: waiting in the end of backward"}, 2);
}

TEST(ProcessFault, ARankThatLeftMainIsNamedOnAnotherNode) {
  Job(Start::kTwoNodes, 4, "", scenario("return-early 3"))
      .expect_failure({"rank 3 on ", "has returned from main", "scenarios.cpp:"}, 2);
}

TEST(ProcessFault, ANanLossIsTheCauseEvenIfTheProgramCatchesIt) {
  Job job(Start::kByItself, 2, "", scenario("nan-loss 1"));
  expect_all_to_hear(job, 2, {"NaN on rank 1 in step 1 ", "scenarios.cpp:"});
}

TEST(ProcessFault, ASlowOrDebuggedRankGetsAWarningAndTime) {
  Job slow(Start::kByItself, 3, "HEDDLE_WATCHDOG=1", scenario("wait-for-a-signal 1"));
  Job debugged(Start::kByItself, 2, "HEDDLE_WATCHDOG=3", scenario("wait-for-a-signal 1"));
  debugged.program_of(0).wait_for_output("asleep");
  const pid_t held = debugged.process_of(1);
  ASSERT_EQ(ptrace(PTRACE_ATTACH, held, nullptr, nullptr), 0);
  waitpid(held, nullptr, __WALL);
  debugged.program_of(0).wait_for_errors("Still waiting for rank 1, held by a debugger");
  sleep(1);  // past the limit for a stopped rank
  ptrace(PTRACE_DETACH, held, nullptr, nullptr);

  slow.program_of(0).wait_for_output("asleep");
  slow.program_of(0).wait_for_errors("Still waiting for rank 1 after 1 s");
  for (Job* job : {&slow, &debugged}) {
    kill(job->process_of(1), SIGUSR2);
    job->expect_success();
    EXPECT_THAT(job->errors(), AllOf(HasSubstr("waiting in barrier at "), HasSubstr("1800 s")));
  }
}

TEST(ProcessFault, AJobThatIsSuspendedAsAWholeGoesOn) {
  Job job(Start::kTwoNodes, 4, kShortWatchdog, program("heddle_trainer"));
  job.program_of(0).wait_for_output("step 10 ");
  for (int rank = 0; rank < 4; ++rank) kill(job.process_of(rank), SIGSTOP);
  sleep(4);
  for (int rank = 0; rank < 4; ++rank) kill(job.process_of(rank), SIGCONT);
  kill(job.process_of(0), SIGTERM);
  job.expect_success();
}

}  // namespace
}  // namespace heddle::testing
