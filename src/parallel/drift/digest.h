#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <limits>

namespace heddle {

/// Which of a tensor's elements a digest covers.
struct Sampling {
  /// At most this many, in evenly spaced runs.
  std::int64_t elements = std::numeric_limits<std::int64_t>::max();
  /// Moves the runs, so that successive samples cover different elements.
  std::uint64_t salt = 0;

  /// For the `count`th occasion, from 1. Most faults are there from the start, so the first two read everything.
  static Sampling at(std::int64_t count);
};

/// A hash of the bits of a tensor's values. It waits for the tensor's device.
std::uint64_t digest_of(const at::Tensor& tensor, Sampling sampling);

}  // namespace heddle
