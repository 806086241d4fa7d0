#include "launch/watchdog.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <span>
#include <thread>

#include "base/text.h"
#include "cluster/waits.h"
#include "launch/spawn.h"

namespace heddle {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using platform::ProcessState;

constexpr auto kTick = 20ms;
constexpr auto kLookInterval = 200ms;
// A longer tick means that this process was stopped too, as the whole job is by Ctrl-Z. That time does not count.
constexpr auto kLongestTick = 250ms;
// After a failure, the program gets this long to reach a collective, which throws, and to unwind.
constexpr auto kGrace = 3s;

}  // namespace

Watchdog::Watchdog(JobBoard& board, Supervisor* supervisor, std::unique_ptr<Relay> relay)
    : board_(board), supervisor_(supervisor), relay_(std::move(relay)), stalls_(board) {}

void Watchdog::start(std::function<void()> end_process) {
  // The thread inherits a full mask, so it takes none of the program's signals.
  sigset_t all;
  sigset_t usual;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &usual);
  std::thread([this, end_process = std::move(end_process)] { run(end_process); }).detach();
  pthread_sigmask(SIG_SETMASK, &usual, nullptr);
}

void Watchdog::close_relay() {
  const std::scoped_lock lock(relay_mutex_);
  if (relay_) std::exchange(relay_, nullptr)->close();
}

void Watchdog::run(const std::function<void()>& end_process) {
  const int leader = board_.local_ranks().front();
  const auto watched = board_.is_leader() ? std::span(board_.local_ranks()).subspan(1) : std::span(&leader, 1);
  Duration since_look{};
  Duration since_failure{};
  for (auto last_tick = Clock::now(); since_failure < kGrace;) {
    if (inheritance() && getppid() != board_.process_of(leader)) {
      // The process that started the job has ended, so its user takes the job to be over. No rank may stay behind.
      board_.report({1, board_.name_of(leader) + " died: it crashed or was killed"});
      break;
    }
    std::this_thread::sleep_for(kTick);
    const auto now = Clock::now();
    const Duration elapsed = std::min(std::chrono::round<Duration>(now - std::exchange(last_tick, now)), kLongestTick);
    if (supervisor_ != nullptr) supervisor_->reap();
    const std::scoped_lock lock(relay_mutex_);
    if (relay_) relay_->exchange(elapsed);
    since_look += elapsed;
    if (board_.failure()) {
      since_failure += elapsed;
    } else if (since_look >= kLookInterval) {
      for (const int rank : watched) look_at(rank, since_look);
      if (board_.own_rank() == 0) stalls_.look(since_look, !relay_ || relay_->is_up_to_date());
      since_look = {};
    }
  }
  end_process();
}

void Watchdog::look_at(int rank, Duration elapsed) {
  const pid_t process = board_.process_of(rank);
  if (process == 0 || (board_.exit_status(rank) && board_.state_of(rank) == ProcessState::kDead)) return;
  const ProcessState state = platform::state_of_process(process);
  board_.set_state(rank, state);
  // If there is a supervisor, it reports the death, because it also knows the signal or the exit status.
  if (state == ProcessState::kDead && supervisor_ == nullptr && !board_.exit_status(rank)) {
    board_.report({1, board_.name_of(rank) + " died: it crashed or was killed"});
  }
  Duration& stopped = stopped_for_[rank];
  stopped = state == ProcessState::kStopped ? stopped + elapsed : Duration();
  if (board_.watchdog() > 0s && stopped >= board_.watchdog()) {
    board_.report({1, concat(board_.name_of(rank), " has been stopped for ", board_.watchdog().count(),
                             " s (the watchdog option). Its process is ", process, ".", list_waits(board_))});
  }
}

}  // namespace heddle
