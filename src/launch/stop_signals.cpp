#include "launch/stop_signals.h"

#include <signal.h>  // NOLINT(modernize-deprecated-headers): sigaction is POSIX
#include <unistd.h>

#include <array>
#include <mutex>

#include "os/platform.h"

namespace heddle {
namespace {

constexpr int kForwarded = 0x68646c;

std::atomic<bool> asked = false;
std::array<std::atomic<int>, 2> interrupts = {};  // direct and forwarded
std::array<struct sigaction, NSIG> previous = {};
pid_t catching_process = 0;

void on_signal(int number, siginfo_t* info, void* context) {
  const bool forwarded = platform::was_sent_with(*info, kForwarded);
  const bool insists = number == SIGINT && ++interrupts[forwarded ? 1 : 0] > 1;
  const struct sigaction& earlier = previous[number];
  const bool has_handler = earlier.sa_handler != SIG_DFL;
  // A fork of this process inherits the handler, but has no training loop that would stop.
  if (insists || (getpid() != catching_process && !has_handler)) {
    signal(number, SIG_DFL);
    raise(number);
    return;
  }
  asked = true;
  if (!has_handler) return;
  if ((earlier.sa_flags & SA_SIGINFO) != 0) {
    earlier.sa_sigaction(number, info, context);
  } else {
    earlier.sa_handler(number);
  }
}

}  // namespace

void catch_stop_signals() {
  static std::once_flag once;
  std::call_once(once, [] {
    catching_process = getpid();
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    for (const int number : {SIGTERM, SIGUSR1, SIGINT}) {
      sigaction(number, nullptr, &previous[number]);
      if (previous[number].sa_handler != SIG_IGN) sigaction(number, &action, nullptr);
    }
  });
}

const std::atomic<bool>& stop_was_asked() { return asked; }

void forward_signal(pid_t process, int signal) { platform::send_signal(process, signal, kForwarded); }

}  // namespace heddle
