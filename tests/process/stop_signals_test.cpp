// What signals do during and between jobs. Each test runs in a new process, because a SIGTERM is remembered for good.

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <optional>

#include "support/expect.h"
#include "support/job.h"

namespace heddle::testing::stop_signals {
namespace {

using ::testing::ExitedWithCode;
using ::testing::KilledBySignal;

struct ProcessSignals : ::testing::Test {
  ProcessSignals() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

volatile std::sig_atomic_t handled = 0;
void count_signal(int /*number*/) { handled = handled + 1; }

/// Whether a new job is told to stop, at first and then after `number` has been raised in it.
std::string answers_of_a_job(std::optional<int> number = {}) {
  auto fabric = launch_job();
  std::string answers = fabric.should_stop() ? "stop" : "go";
  if (!number) return answers;
  std::raise(*number);
  return answers + (fabric.should_stop() ? ",stop" : ",go");
}

void say(const std::string& text) { std::fputs((text + ";").c_str(), stderr); }

TEST_F(ProcessSignals, SigtermEndsTheProgramAgainOnceAllThatAJobSetUpIsGone) {
  const auto program = [] {
    std::optional<Fabric> fabric = launch_job();
    std::ignore = fabric->should_stop();
    std::optional model = fabric->setup(torch::nn::Linear(2, 2));
    fabric.reset();
    std::raise(SIGTERM);
    say("the model holds the job");
    model.reset();
    std::raise(SIGTERM);
  };
  EXPECT_EXIT(program(), KilledBySignal(SIGTERM), "the model holds the job");
}

TEST_F(ProcessSignals, SigtermStopsLaterJobsAndSigusr1OnlyItsOwn) {
  const auto program = [] {
    std::signal(SIGUSR1, count_signal);
    say(answers_of_a_job(SIGUSR1));
    std::raise(SIGUSR1);
    say(answers_of_a_job(SIGTERM));
    say(answers_of_a_job());
    say(launch(job_options(), [](Fabric& fabric) { return fabric.should_stop(); }) ? "stop" : "go");
    std::exit(handled);
  };
  EXPECT_EXIT(program(), ExitedWithCode(2), "go,stop;go,stop;stop;stop;");
}

TEST_F(ProcessSignals, TheHandlersStayUntilTheLastOfTwoJobsEnds) {
  const auto program = [] {
    {
      auto outer = launch_job();
      std::ignore = outer.should_stop();
      say(answers_of_a_job());
      std::raise(SIGUSR1);
      say(outer.should_stop() ? "stop" : "go");
    }
    std::raise(SIGUSR1);
  };
  EXPECT_EXIT(program(), KilledBySignal(SIGUSR1), "go;stop;");
}

TEST_F(ProcessSignals, AHandlerInstalledDuringAJobStaysAndMayCallTheOneBefore) {
  const auto program = [] {
    static struct sigaction before = {};
    struct sigaction own = {};
    own.sa_flags = SA_SIGINFO;
    own.sa_sigaction = [](int number, siginfo_t* info, void* context) {
      count_signal(number);
      before.sa_sigaction(number, info, context);
    };
    {
      auto fabric = launch_job();
      std::ignore = fabric.should_stop();
      sigaction(SIGUSR1, &own, &before);
    }
    say(answers_of_a_job(SIGUSR1));
    struct sigaction after = {};
    sigaction(SIGUSR1, nullptr, &after);
    say(after.sa_sigaction == own.sa_sigaction ? "its own" : "another");
    say(handled == 1 ? "once" : "not once");
    std::raise(SIGUSR1);  // whose default action is behind the two handlers
  };
  EXPECT_EXIT(program(), ::testing::KilledBySignal(SIGUSR1), "go,stop;its own;once;");
}

TEST_F(ProcessSignals, ARequestStopsOnlyItsOwnJob) {
  auto fabric = launch_job();
  fabric.request_stop();
  EXPECT_TRUE(fabric.should_stop());
  EXPECT_EQ(answers_of_a_job(), "go");
}

}  // namespace
}  // namespace heddle::testing::stop_signals
