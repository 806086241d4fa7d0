#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "device/stream.h"
#include "device/timeline.h"

namespace heddle {

/// Runs tasks in order on one thread, which starts with the first. Post and drain from one thread at a time.
///
/// On an accelerator that thread has a stream of its own. A task's kernels follow all that its poster's stream had been
/// given, and whoever waits for a task has their stream wait for its kernels. The host waits for no kernel.
class WorkQueue {
 public:
  /// With `in_step`, `post` returns only once its task has run, so that only kernels overlap.
  explicit WorkQueue(c10::Device device = c10::kCPU, bool in_step = false, std::shared_ptr<Timeline> timeline = {})
      : device_(device), in_step_(in_step), timeline_(std::move(timeline)) {}
  ~WorkQueue();
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;

  /// Returns a ticket for `wait_for`.
  std::uint64_t post(std::function<void()> task);

  /// Waits for one task and those before it. Drains if any has thrown.
  void wait_for(std::uint64_t ticket);
  /// Leaves any exception for the next `drain`.
  void wait_quietly_for(std::uint64_t ticket) noexcept;

  /// Waits for all tasks. Rethrows the first exception, after which the remaining tasks were dropped.
  /// Does nothing when called from a task.
  void drain();

  /// Makes kernels that tasks launch from now on follow the caller's, so that memory which a task allocated can be
  /// freed at once. LibTorch's `record_stream` would hold it for as long as the host runs ahead.
  void follow_current_stream() const noexcept;

  /// Whether the caller is a task.
  [[nodiscard]] bool is_own_thread() const;
  /// Whether the caller is a task that nobody is waiting for, and so competes with other work for a core.
  [[nodiscard]] bool in_background() const;

 private:
  void run();
  void await_kernels_of(std::uint64_t ticket) noexcept;

  c10::Device device_;
  bool in_step_;
  std::shared_ptr<Timeline> timeline_;
  std::optional<c10::Stream> stream_;
  std::map<std::uint64_t, Event> kernels_;  // of finished tasks, by ticket
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;  // the front one stays until it has finished
  std::uint64_t finished_ = 0;
  std::exception_ptr error_;
  std::atomic<bool> draining_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace heddle
