#include "data/prefetcher.h"

#include <ATen/Parallel.h>

namespace heddle {

Prefetcher::Prefetcher(Produce produce, std::size_t workers, std::size_t window)
    : produce_(std::move(produce)), window_(window) {
  try {
    for (std::size_t worker = 0; worker < workers; ++worker)
      threads_.emplace_back(&Prefetcher::work, this, worker, workers);
  } catch (...) {
    stop();
    throw;
  }
}

Prefetcher::~Prefetcher() { stop(); }

void Prefetcher::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Prefetcher::work(std::size_t worker, std::size_t workers) {
  at::init_num_threads();
  thread_limit_.inherit();
  for (std::size_t step = worker;; step += workers) {
    {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return stopping_ || step < next_step_ + window_; });
      if (stopping_) return;
    }
    Outcome outcome;
    try {
      outcome.batch = produce_(worker, step);
    } catch (...) {
      outcome.error = std::current_exception();
    }
    const bool was_last = outcome.batch == nullptr;
    {
      const std::scoped_lock lock(mutex_);
      finished_[step] = std::move(outcome);
    }
    changed_.notify_all();
    if (was_last) return;
  }
}

std::optional<detail::AnyBatch> Prefetcher::next(std::optional<std::chrono::milliseconds> timeout) {
  std::unique_lock lock(mutex_);
  const auto is_ready = [&] { return finished_.contains(next_step_); };
  if (!timeout) {
    changed_.wait(lock, is_ready);
  } else if (!changed_.wait_for(lock, *timeout, is_ready)) {
    return std::nullopt;
  }
  Outcome outcome = std::move(finished_.extract(next_step_++).mapped());
  lock.unlock();
  changed_.notify_all();
  if (outcome.error) std::rethrow_exception(outcome.error);
  return std::move(outcome.batch);
}

}  // namespace heddle
