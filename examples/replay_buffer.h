#pragma once

#include <torch/types.h>

#include <algorithm>
#include <mutex>
#include <vector>

#include "pendulum.h"

namespace examples {

struct Transition {
  Pendulum::Observation before;
  float effort;
  float reward;
  Pendulum::Observation after;
};

/// The newest transitions. One thread adds them while others sample.
class ReplayBuffer {
 public:
  static constexpr int64_t kColumns = sizeof(Transition) / sizeof(float);

  explicit ReplayBuffer(size_t capacity) : ring_(capacity) {}

  void add(const Transition& transition) {
    const std::scoped_lock lock(mutex_);
    ring_[added_++ % ring_.size()] = transition;
  }

  [[nodiscard]] int64_t size() const {
    const std::scoped_lock lock(mutex_);
    return static_cast<int64_t>(std::min(added_, ring_.size()));
  }

  /// A row for each transition, picked by the calling thread's random stream.
  [[nodiscard]] torch::Tensor sample(int64_t count) const {
    const torch::Tensor picks = torch::randint(size(), {count}, torch::kInt64);
    torch::Tensor rows = torch::empty({count, kColumns});
    const auto* pick = picks.const_data_ptr<int64_t>();
    auto* row = static_cast<Transition*>(rows.data_ptr());
    // The control loop waits for this lock, so only the copying happens under it.
    const std::scoped_lock lock(mutex_);
    for (int64_t i = 0; i < count; ++i) row[i] = ring_[pick[i]];
    return rows;
  }

 private:
  mutable std::mutex mutex_;
  std::vector<Transition> ring_;
  size_t added_ = 0;
};

}  // namespace examples
