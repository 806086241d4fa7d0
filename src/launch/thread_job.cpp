#include "launch/thread_job.h"

#include <heddle/error.h>

#include <list>
#include <utility>

#include "base/exception_text.h"
#include "base/text.h"
#include "cluster/stall_watch.h"
#include "os/program_thread.h"

namespace heddle {
namespace {

bool is_communication_error(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const CommunicationError&) {
    return true;
  } catch (...) {
    return false;
  }
}

}  // namespace

ThreadJob::ThreadJob(int ranks, std::chrono::seconds watchdog) : boards_(JobBoard::for_threads(ranks, watchdog)) {}

Membership ThreadJob::membership_of(int rank) const {
  const int ranks = boards_[0]->ranks();
  return {.placement = {.rank = rank, .world_size = ranks, .local_rank = rank, .local_size = ranks},
          .board = ranks > 1 ? boards_[rank] : nullptr};
}

void ThreadJob::run(const std::function<void(int)>& work, const std::function<void()>& interrupt) {
  {
    std::list<ProgramThread> threads;
    for (int rank = 0; rank < boards_[0]->ranks() && !has_failed(); ++rank) {
      try {
        const std::scoped_lock lock(mutex_);
        threads.emplace_back([this, rank, &work] { run_rank(rank, work); });
        running_.insert(rank);
      } catch (...) {
        fail(rank, std::current_exception());
      }
    }
    watch(interrupt);
  }
  if (cause_) std::rethrow_exception(cause_);
  if (const auto failure = boards_[0]->failure()) throw CommunicationError("[launch] The job failed: " + failure->text);
}

void ThreadJob::run_rank(int rank, const std::function<void(int)>& work) noexcept {
  try {
    work(rank);
  } catch (...) {
    fail(rank, std::current_exception());
  }
  boards_[rank]->leave(rank, 0);
  const std::scoped_lock lock(mutex_);
  running_.erase(rank);
  changed_.notify_one();
}

void ThreadJob::fail(int rank, const std::exception_ptr& error) {
  const std::scoped_lock lock(mutex_);
  // A rank that throws in a collective call tells the others first, and their errors may get here before its own.
  if (!cause_ || (is_communication_error(cause_) && !is_communication_error(error))) cause_ = error;
  boards_[rank]->report({1, concat(boards_[rank]->name_of(rank), " threw: ", text_of(error))});
  changed_.notify_one();
}

void ThreadJob::watch(const std::function<void()>& interrupt) {
  using namespace std::chrono_literals;
  constexpr auto kInterval = 200ms;
  JobBoard& board = *boards_[0];
  StallWatch stalls(board);
  std::chrono::milliseconds since_failure{};  // in intervals, so that a suspension does not count
  bool has_warned = false;
  for (std::unique_lock lock(mutex_); !running_.empty(); lock.lock()) {
    const auto elapsed = changed_.wait_for(lock, kInterval) == std::cv_status::timeout ? kInterval : 0ms;
    const std::vector<int> running(running_.begin(), running_.end());
    lock.unlock();
    const std::optional<Failure> failure = board.failure();
    if (!failure) {
      stalls.look(elapsed);
      continue;
    }
    interrupt();
    since_failure += elapsed;
    const bool is_overdue = !running.empty() && board.watchdog() > 0s && since_failure >= board.watchdog();
    if (is_overdue && !std::exchange(has_warned, true)) {
      notice(concat("Still waiting for ", name_ranks(running), " to return, ", board.watchdog().count(),
                    " s after the job failed. A thread cannot be ended, and learns of a failure only in a collective "
                    "call such as should_stop(). The cause: ",
                    failure->text));
    }
  }
}

}  // namespace heddle
