#pragma once

#include <heddle/detail/batch_source.h>

#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "compat/thread_limit.h"

namespace heddle {

/// Makes batches ahead of their use on worker threads, and hands them over in order.
class Prefetcher {
 public:
  /// Makes the batch of a step, or null after the last. Step s always goes to worker `s % workers`.
  using Produce = std::function<detail::AnyBatch(std::size_t worker, std::size_t step)>;

  /// At most `window` batches are made or in the making at a time.
  Prefetcher(Produce produce, std::size_t workers, std::size_t window);
  ~Prefetcher();
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  /// Empty on a timeout. Rethrows what making this batch threw. Not to be called again after a null or an exception.
  std::optional<detail::AnyBatch> next(std::optional<std::chrono::milliseconds> timeout);

 private:
  struct Outcome {
    detail::AnyBatch batch;
    std::exception_ptr error;
  };

  void work(std::size_t worker, std::size_t workers);
  void stop();

  Produce produce_;
  std::size_t window_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::size_t, Outcome> finished_;
  std::size_t next_step_ = 0;
  bool stopping_ = false;
  ThreadLimit thread_limit_;
  std::vector<std::thread> threads_;
};

}  // namespace heddle
