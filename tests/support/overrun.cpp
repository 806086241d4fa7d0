#include "support/overrun.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <gtest/gtest.h>
#include <pthread.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <thread>

namespace heddle::testing {
namespace {

using namespace std::chrono_literals;
using WallClock = std::chrono::system_clock;

constexpr const char* kDeadlineVariable = "HEDDLE_TEST_DEADLINE";

std::atomic<const ::testing::TestInfo*> running_test = nullptr;
std::atomic<WallClock::time_point> running_since = WallClock::now();

struct TestTracker : ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo& test) override {
    running_since = WallClock::now();
    running_test = &test;
  }
  void OnTestEnd(const ::testing::TestInfo& /*test*/) override { running_test = nullptr; }
};

// Filled by one thread at a time, in a signal handler.
std::array<void*, 64> stack_frames;
std::atomic<int> stack_depth = 0;

void record_stack(int /*signal*/) { stack_depth = backtrace(stack_frames.data(), stack_frames.size()); }

/// Without its arguments. Empty for a function that is private to its file.
std::string function_at(void* address) {
  Dl_info symbol;
  if (dladdr(address, &symbol) == 0 || symbol.dli_sname == nullptr) return "";
  char* const readable = abi::__cxa_demangle(symbol.dli_sname, nullptr, nullptr, nullptr);
  const std::string name = readable != nullptr ? readable : symbol.dli_sname;
  std::free(readable);
  return name.substr(0, std::min<std::size_t>(name.find('('), 120));
}

/// `interrupt` sends SIGURG to the thread in question.
std::string stack_of(const std::function<void()>& interrupt) {
  stack_depth = 0;
  interrupt();
  for (int waits = 0; stack_depth == 0 && waits < 50; ++waits) std::this_thread::sleep_for(2ms);
  std::string text;
  for (void* const frame : std::span(stack_frames).first(stack_depth)) {
    const std::string name = function_at(frame);
    if (name.find("testing::internal") != std::string::npos) break;
    if (!name.empty()) text += "    " + name + "\n";
  }
  return text;
}

std::string overrun_report(int rank, pthread_t main_thread) {
  const ::testing::TestInfo* const test = running_test;
  const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(WallClock::now() - running_since.load());
  std::string text = "OVERRUN: rank " + std::to_string(rank);
  text += test == nullptr ? " is in no test\n"
                          : std::string(" has been in ") + test->test_suite_name() + "." + test->name() + " for " +
                                std::to_string(seconds.count()) + " s\n";
  std::signal(SIGURG, record_stack);
  text += "  main thread:\n" + stack_of([&] { pthread_kill(main_thread, SIGURG); });
#ifdef __linux__
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    const pid_t thread = std::stoi(task.path().filename());
    if (thread == getpid() || thread == syscall(SYS_gettid)) continue;
    // On a device, backward runs on autograd's threads. Idle pools would only lengthen the report.
    const std::string stack = stack_of([&] { syscall(SYS_tgkill, getpid(), thread, SIGURG); });
    if (stack.find("heddle::") != std::string::npos) text += "  thread " + std::to_string(thread) + ":\n" + stack;
  }
#endif
  return text;
}

}  // namespace

void report_overrun_after(std::chrono::seconds limit, int rank) {
  setenv(kDeadlineVariable, std::to_string(WallClock::to_time_t(WallClock::now() + limit)).c_str(), /*replace=*/0);
  const auto deadline = WallClock::from_time_t(std::stoll(std::getenv(kDeadlineVariable)));
  ::testing::UnitTest::GetInstance()->listeners().Append(new TestTracker);
  record_stack(0);  // The first call loads a library, which a signal handler must not.

  // The thread inherits this mask, so it takes no signal that a test sends to the process.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread([deadline, rank, main_thread = pthread_self()] {
    std::this_thread::sleep_until(deadline);
    std::fputs(overrun_report(rank, main_thread).c_str(), stderr);
    std::this_thread::sleep_for(3s);  // The first rank to exit ends the others, which may still be printing.
    std::_Exit(124);
  }).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace heddle::testing
