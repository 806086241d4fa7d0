#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace heddle {

/// A matrix of fp32 or bf16 whose rows are runs of memory.
struct Columns {
  std::int64_t rows;
  std::int64_t row_stride;
  std::int64_t columns;
  bool is_bfloat16;
};

/// What to sum down each column: `first`, and unless `second` is null, the product of `first` and `second - centre`.
struct Summands {
  const void* first;
  const void* second = nullptr;
  /// One for each column.
  const float* centre = nullptr;
};

/// Adds to `plain` and `products`, on this thread.
void add_column_sums(const Columns& shape, const Summands& summands, double* plain, double* products);

/// On as many threads as pay. Writes the plain sums, and after them those of the products if there are any.
void sum_columns(const Columns& shape, const Summands& summands, double* sums);

/// `sums += terms`. They must not overlap.
void add_floats(const float* terms, std::int64_t count, float* sums);

/// What batch norm makes of a channel's sum and sum of squares.
struct Moments {
  Moments(double sum, double of_squares, double terms)
      : count(terms), mean(sum / terms), variance(std::max((of_squares / terms) - (mean * mean), 0.0)) {}

  [[nodiscard]] float scale(double epsilon) const {
    return variance == 0 && epsilon == 0 ? 0 : static_cast<float>(1 / std::sqrt(variance + epsilon));
  }
  void blend_into(float& running_mean, float& running_variance, double momentum) const {
    running_mean = static_cast<float>((momentum * mean) + ((1 - momentum) * running_mean));
    running_variance =
        static_cast<float>((momentum * (variance * count / (count - 1))) + ((1 - momentum) * running_variance));
  }

  double count;
  double mean;
  double variance;
};

}  // namespace heddle
