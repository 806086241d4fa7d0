#include "comm/work_queue.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>

#include "compat/thread_limit.h"
#include "device/selection.h"

namespace heddle {
namespace {

thread_local const WorkQueue* served_by_this_thread = nullptr;

/// After a device-side assert every call throws, and so will the next one that can.
void unless_device_has_failed(const auto& call) noexcept {
  try {
    call();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

WorkQueue::~WorkQueue() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

std::uint64_t WorkQueue::post(std::function<void()> task) {
  std::unique_lock lock(mutex_);
  if (!thread_.joinable()) {
    stream_ = side_stream(device_);
    thread_ = std::thread([this, limit = ThreadLimit()] {
      limit.inherit();
      run();
    });
  }
  const std::uint64_t ticket = finished_ + tasks_.size() + 1;
  if (stream_) {
    task = [this, ticket, inputs = Event(device_), work = std::move(task)] {
      const c10::StreamGuard on_the_side(*stream_);
      inputs.await();
      const auto mark = [&] {
        const std::scoped_lock kernels_lock(mutex_);
        kernels_[ticket] = Event(device_);
      };
      try {
        work();
      } catch (...) {
        mark();  // it may have launched some
        throw;
      }
      mark();
    };
  }
  tasks_.push_back(std::move(task));
  lock.unlock();
  changed_.notify_all();
  if (in_step_) {
    const TimedPhase timed(timeline_.get(), Phase::kCommunication);
    lock.lock();
    changed_.wait(lock, [&] { return finished_ >= ticket; });
  }
  return ticket;
}

void WorkQueue::wait_quietly_for(std::uint64_t ticket) noexcept {
  const TimedPhase timed(timeline_.get(), Phase::kCommunication);
  std::unique_lock lock(mutex_);
  draining_ = true;
  changed_.wait(lock, [&] { return finished_ >= ticket; });
  draining_ = false;
  await_kernels_of(ticket);
}

void WorkQueue::await_kernels_of(std::uint64_t ticket) noexcept {
  // The stream works in order, so a later event stands for the earlier ones.
  if (ticket == 0 || kernels_.empty()) return;
  const auto event = kernels_.lower_bound(std::min(ticket, kernels_.rbegin()->first));
  unless_device_has_failed([&] { event->second.await(); });
  kernels_.erase(kernels_.begin(), event);
}

void WorkQueue::follow_current_stream() const noexcept {
  if (stream_) unless_device_has_failed([&] { Event(device_).await(stream_); });
}

void WorkQueue::wait_for(std::uint64_t ticket) {
  wait_quietly_for(ticket);
  std::unique_lock lock(mutex_);
  if (!error_) return;
  lock.unlock();
  drain();
}

void WorkQueue::drain() {
  if (is_own_thread()) return;
  const TimedPhase timed(timeline_.get(), Phase::kCommunication);
  std::unique_lock lock(mutex_);
  draining_ = true;
  changed_.wait(lock, [this] { return tasks_.empty(); });
  draining_ = false;
  await_kernels_of(finished_);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

bool WorkQueue::is_own_thread() const { return served_by_this_thread == this; }

bool WorkQueue::in_background() const { return is_own_thread() && !draining_; }

void WorkQueue::run() {
  served_by_this_thread = this;
  adopt_device(device_);
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (stopping_) return;
    std::exception_ptr error = error_;
    {
      const std::function<void()> task = std::move(tasks_.front());
      lock.unlock();
      try {
        if (!error) task();
      } catch (...) {
        error = std::current_exception();
      }
    }
    lock.lock();
    error_ = error;
    tasks_.pop_front();
    ++finished_;
    changed_.notify_all();
  }
}

}  // namespace heddle
