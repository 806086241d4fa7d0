#include "launch/stop_signals.h"

#include <signal.h>  // NOLINT(modernize-deprecated-headers): sigaction is POSIX
#include <unistd.h>

#include <array>
#include <mutex>

#include "os/platform.h"

namespace heddle {
namespace {

constexpr int kForwarded = 0x68646c;
constexpr std::array kStopSignals = {SIGTERM, SIGUSR1, SIGINT};

std::atomic<bool> process_was_asked = false;
std::atomic<std::uint32_t> user_signals = 0;
std::array<std::atomic<int>, 2> interrupts = {};  // direct and forwarded

std::mutex listeners_mutex;
std::atomic<int> listeners = 0;
std::array<struct sigaction, NSIG> previous = {};
/// For a handler that was installed during an earlier job, and that goes on calling Heddle's after this one.
std::array<struct sigaction, NSIG> previous_of_earlier_job = {};
std::atomic<pid_t> catching_process = 0;
std::array<std::atomic<const siginfo_t*>, NSIG> being_passed_on = {};

void pass_on(int number, siginfo_t* info, void* context) {
  const struct sigaction& earlier = previous[number];
  being_passed_on[number] = info;
  if ((earlier.sa_flags & SA_SIGINFO) != 0) {
    earlier.sa_sigaction(number, info, context);
  } else {
    earlier.sa_handler(number);
  }
  being_passed_on[number] = nullptr;
}

void on_signal(int number, siginfo_t* info, void* context) {
  // A handler that the program installed during an earlier job may call this one in turn.
  if (info != nullptr && being_passed_on[number] == info) return;
  const bool forwarded = info != nullptr && platform::was_sent_with(*info, kForwarded);
  // A fork of this process inherits the handler, but has no training loop that would stop.
  const bool has_a_job = listeners > 0 && getpid() == catching_process;
  const bool insists = has_a_job && number == SIGINT && ++interrupts[forwarded ? 1 : 0] > 1;
  const bool has_handler = previous[number].sa_handler != SIG_DFL && previous[number].sa_handler != SIG_IGN;
  if (insists || (!has_a_job && !has_handler)) {
    signal(number, SIG_DFL);
    raise(number);
    return;
  }
  if (has_a_job && number == SIGUSR1) ++user_signals;
  if (has_a_job && number != SIGUSR1) process_was_asked = true;
  if (has_handler) pass_on(number, info, context);
}

bool is_caught_here(int number) {
  struct sigaction current = {};
  sigaction(number, nullptr, &current);
  return current.sa_sigaction == on_signal;
}

void catch_stop_signals() {
  catching_process = getpid();
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int number : kStopSignals) {
    if (is_caught_here(number)) continue;  // as in a forked child
    previous_of_earlier_job[number] = previous[number];
    sigaction(number, nullptr, &previous[number]);
    if (previous[number].sa_handler != SIG_IGN) sigaction(number, &action, nullptr);
  }
}

/// A handler that the program has installed meanwhile stays.
void release_stop_signals() {
  for (const int number : kStopSignals) {
    if (!is_caught_here(number)) continue;
    sigaction(number, &previous[number], nullptr);
    previous[number] = previous_of_earlier_job[number];
  }
}

}  // namespace

StopRequest::StopRequest(bool takes_signals) : takes_signals_(takes_signals), earlier_user_signals_(user_signals) {}

StopRequest::~StopRequest() {
  if (!is_listening_) return;
  const std::scoped_lock lock(listeners_mutex);
  if (listeners == 1) release_stop_signals();
  --listeners;
}

void StopRequest::listen() {
  if (!takes_signals_ || is_listening_.exchange(true)) return;
  const std::scoped_lock lock(listeners_mutex);
  ++listeners;
  catch_stop_signals();
}

bool StopRequest::was_asked() const {
  return asked_ || process_was_asked || (takes_signals_ && user_signals != earlier_user_signals_);
}

void forward_signal(pid_t process, int signal) { platform::send_signal(process, signal, kForwarded); }

}  // namespace heddle
