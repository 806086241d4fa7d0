#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "cluster/job_board.h"
#include "launch/job.h"

namespace heddle {

/// A job whose ranks are threads of this process. The thread that runs it is their watchdog.
class ThreadJob {
 public:
  ThreadJob(int ranks, std::chrono::seconds watchdog);

  [[nodiscard]] Membership membership_of(int rank) const;

  /// Calls `work` with each rank's number on a new thread, and returns when all those have ended. If the job fails, it
  /// calls `interrupt` until they have, and then throws the first cause.
  void run(const std::function<void(int rank)>& work, const std::function<void()>& interrupt);

  /// Fails the job with what a rank has thrown. The other ranks' waits end with a `CommunicationError`.
  void fail(int rank, const std::exception_ptr& error);
  [[nodiscard]] bool has_failed() const { return boards_[0]->failure().has_value(); }

 private:
  void run_rank(int rank, const std::function<void(int)>& work) noexcept;
  void watch(const std::function<void()>& interrupt);

  std::vector<std::shared_ptr<JobBoard>> boards_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<int> running_;
  std::exception_ptr cause_;
};

}  // namespace heddle
