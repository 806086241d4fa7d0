#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace heddle {

/// A shuffle of 0 to `size - 1` that depends on its arguments alone, on every platform.
std::vector<std::size_t> shuffled_order(std::size_t size, std::uint64_t seed, std::uint64_t epoch);

/// Deals an epoch's order out to the ranks. Each step takes the next `ranks * batch_size` positions.
class Schedule {
 public:
  struct Shape {
    std::size_t samples;
    std::size_t batch_size;
    std::size_t ranks;
    bool drop_last;
    /// Where the samples cannot be spread so that every rank has a batch at every step: repeat some, or not.
    bool pad;
    /// The positions before this one are done.
    std::size_t start = 0;
  };

  explicit Schedule(Shape shape);

  [[nodiscard]] std::size_t batches_of(std::size_t rank) const;

  /// The samples of one batch. `order` has `samples` entries, or none if the samples come in sequence.
  [[nodiscard]] std::vector<std::size_t> batch(std::span<const std::size_t> order, std::size_t step,
                                               std::size_t rank) const;

  /// The positions that are done before a step, which may be one past the last.
  [[nodiscard]] std::size_t start_of(std::size_t step) const;

 private:
  Shape shape_;
  std::size_t steps_;
  std::size_t last_start_;  // where the last step begins
  std::size_t end_;         // past `samples` if padded
};

}  // namespace heddle
