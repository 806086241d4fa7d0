#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>

namespace heddle {

/// The first epochs of the last few loaders that are gone, each as a fingerprint. Safe from any thread.
class PastOrders {
 public:
  void add(std::uint64_t order) {
    constexpr std::size_t kRemembered = 64;
    const std::scoped_lock lock(mutex_);
    orders_.push_back(order);
    if (orders_.size() > kRemembered) orders_.pop_front();
  }

  /// True at most once.
  bool is_first_repeat(std::uint64_t order) {
    const std::scoped_lock lock(mutex_);
    if (has_repeated_) return false;
    return has_repeated_ = std::ranges::find(orders_, order) != orders_.end();
  }

 private:
  std::mutex mutex_;
  std::deque<std::uint64_t> orders_;
  bool has_repeated_ = false;
};

/// What a job and its loaders share.
struct DataOrder {
  /// Set by `Fabric::seed`, which may come after a loader is made.
  std::optional<std::uint64_t> seed;
  /// The number of `Fabric::seed` calls so far.
  std::uint64_t seedings = 0;
  /// Of the last shuffled batch. Backward compares it across ranks: one that began an extra pass shuffles differently.
  std::uint64_t epoch = 0;
  PastOrders past;
};

}  // namespace heddle
