#include "run_command.h"

#include <fcntl.h>
#include <signal.h>  // NOLINT(modernize-deprecated-headers): sigaction is POSIX
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <iostream>

#include "base/text.h"
#include "launch/console.h"
#include "launch/stop_signals.h"
#include "launch/supervisor.h"
#include "os/platform.h"
#include "output_collector.h"

namespace {

using namespace std::chrono_literals;
using heddle::concat;
using heddle::ConsoleMessage;

// The statuses that shells use.
constexpr int kCannotExecute = 126;
constexpr int kNotFound = 127;
constexpr int kKilled = 128;

// The other ranks end within this time of the first. A process that still holds a pipe after that is not a rank.
constexpr auto kOrphanPatience = 5s;
constexpr std::array kForwardedSignals = {SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGHUP, SIGQUIT};

std::atomic<pid_t> program = 0;
std::atomic<int> stop_signal = 0;

void on_signal(int number, siginfo_t* /*info*/, void* /*context*/) {
  const int interrupted_errno = errno;
  if (number != SIGUSR2) stop_signal = number;
  if (const pid_t target = program) heddle::forward_signal(target, number);
  errno = interrupted_errno;
}

void handle_forwarded_signals(const struct sigaction& action) {
  for (const int number : kForwardedSignals) {
    struct sigaction current = {};
    sigaction(number, nullptr, &current);
    if (current.sa_handler != SIG_IGN) sigaction(number, &action, nullptr);  // as under nohup
  }
}

[[noreturn]] void become(char** command) {
  execvp(command[0], command);
  const int error = errno;
  std::cerr << "heddle run: cannot execute '" << command[0] << "': " << std::strerror(error) << '\n';
  if (error == ENOENT && std::strchr(command[0], '/') == nullptr && access(command[0], X_OK) == 0) {
    std::cerr << "For the program in this folder, write ./" << command[0] << '\n';
  }
  _exit(error == ENOENT ? kNotFound : kCannotExecute);
}

void start_program(char** command, const heddle::Descriptor& console, const heddle::OutputPipes& output) {
  // Held back until `program` is set, and in the child until its handlers are gone.
  sigset_t all;
  sigset_t usual;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, &usual);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0) {
    heddle::platform::signal_when_parent_ends(SIGKILL);
    if (getppid() != parent) _exit(EXIT_FAILURE);
    handle_forwarded_signals({});
    sigprocmask(SIG_SETMASK, &usual, nullptr);
    std::string variable = output.variable(console.get());
    putenv(variable.data());
    fcntl(console.get(), F_SETFD, 0);
    dup2(output.writing[0].get(), STDOUT_FILENO);
    dup2(output.writing[1].get(), STDERR_FILENO);
    become(command);
  }
  if (child < 0) heddle::platform::throw_system_error(concat("start ", command[0]));
  program = child;
  if (stop_signal != 0) heddle::forward_signal(child, stop_signal);
  sigprocmask(SIG_SETMASK, &usual, nullptr);
}

/// Ends a first rank that stays stopped where no other rank can: it is alone on its host, or has yet to start them.
class StoppedRankWatch {
 public:
  void watch(int rank, std::chrono::seconds limit) {
    rank_ = rank;
    limit_ = limit;
  }

  /// Returns the cause if it has just done so.
  std::optional<std::string> look_at(pid_t process) {
    const auto now = std::chrono::steady_clock::now();
    if (limit_ == 0s || now - last_look_ < kInterval) return std::nullopt;
    last_look_ = now;
    // This counts checks and not elapsed time, because Ctrl-Z stops this process too.
    const bool stopped = heddle::platform::state_of_process(process) == heddle::platform::ProcessState::kStopped;
    looks_ = stopped ? looks_ + 1 : 0;
    if (looks_ * kInterval < limit_ + kOtherRanksTurn) return std::nullopt;
    kill(process, SIGKILL);
    return concat("rank ", rank_, " has been stopped for ", limit_.count(), " s (the watchdog option)");
  }

 private:
  static constexpr auto kInterval = 500ms;
  static constexpr auto kOtherRanksTurn = 4s;  // their report is better: it says where they wait

  int rank_ = 0;
  std::chrono::seconds limit_{};
  std::chrono::steady_clock::time_point last_look_;
  int looks_ = 0;
};

/// Runs the program once, until all its ranks have ended, and returns its wait status.
int attempt(char** command, OutputCollector& collector) {
  const auto [console, ranks_console] = heddle::open_console();
  {
    heddle::OutputPipes output;
    start_program(command, ranks_console, output);
    collector.add(std::move(output.reading), std::nullopt);
  }

  int status = 0;
  std::string cause;
  StoppedRankWatch stopped_rank;
  std::chrono::steady_clock::time_point ended;
  while (true) {
    if (program != 0 && waitpid(program, &status, WNOHANG) > 0) {
      program = 0;
      ended = std::chrono::steady_clock::now();
    }
    while (auto message = heddle::receive_on_console(console)) {
      if (message->kind == ConsoleMessage::Kind::kFirstRank) {
        collector.name_first_rank(message->rank);
        stopped_rank.watch(message->rank, std::chrono::seconds(std::stoi(message->text)));
      }
      if (message->kind == ConsoleMessage::Kind::kNewRank) collector.add(std::move(message->pipes), message->rank);
      if (message->kind == ConsoleMessage::Kind::kFailure) cause = std::move(message->text);
    }
    if (program != 0 && cause.empty()) cause = stopped_rank.look_at(program).value_or("");
    const bool pipes_were_open = collector.has_open_pipes();
    if (program == 0 && !pipes_were_open) break;
    const bool had_output = collector.collect(console, pipes_were_open ? 50ms : 2ms);
    if (program == 0 && !had_output && std::chrono::steady_clock::now() - ended > kOrphanPatience) break;
  }

  if (WIFSIGNALED(status) && WTERMSIG(status) == stop_signal) {
    cause.clear();  // the other ranks saw a death, but it was asked for
  } else if (WIFSIGNALED(status) && cause.empty()) {
    cause = concat(command[0], " ", heddle::describe_kill(WTERMSIG(status)));
  }
  collector.finish(cause.empty() ? "" : concat("[heddle] The job failed: ", cause, "\n"));
  return status;
}

}  // namespace

int run_program(char** command, const RunSettings& settings) {
  struct sigaction forward = {};
  forward.sa_sigaction = on_signal;
  forward.sa_flags = SA_SIGINFO | SA_RESTART;
  handle_forwarded_signals(forward);
  signal(SIGCHLD, SIG_DFL);  // or there would be no status to wait for

  OutputCollector collector(settings.log_folder);
  for (int restart = 1;; ++restart) {
    const int wait_status = attempt(command, collector);
    const int status = WIFSIGNALED(wait_status) ? kKilled + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
    if (WIFSIGNALED(wait_status) && WTERMSIG(wait_status) == SIGINT) {
      signal(SIGINT, SIG_DFL);  // a shell leaves its own loop only for a command that Ctrl-C killed
      raise(SIGINT);
    }
    const bool never_ran = status == kCannotExecute || status == kNotFound;
    if (status == 0 || never_ran || stop_signal != 0 || restart > settings.max_restarts) return status;
    heddle::notice(concat("Restart ", restart, " of ", settings.max_restarts, ", after exit status ", status, "."));
  }
}
