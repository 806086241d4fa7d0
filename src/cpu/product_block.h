#pragma once

#include <cstdint>
#include <span>

namespace heddle {

constexpr std::int64_t divide_up(std::int64_t value, std::int64_t divisor) { return (value + divisor - 1) / divisor; }

/// Strides are in elements.
struct FloatMatrix {
  const float* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  [[nodiscard]] FloatMatrix from(std::int64_t row, std::int64_t column) const {
    if (data == nullptr) return *this;
    return {data + (row * row_stride) + (column * column_stride), row_stride, column_stride};
  }
};

/// `result = addend + left * right + left * right + ...`, on which products and convolutions are built.
struct ProductBlock {
  /// How many rows are computed at once.
  static constexpr std::int64_t kTileRows = 6;
  static constexpr std::int64_t kMostColumns = 64;

  struct Term {
    const float* left;
    /// As `pack_right` leaves it.
    const float* right;
    std::int64_t depth;
  };

  std::span<const Term> terms;
  std::int64_t left_row_stride;
  std::int64_t left_column_stride;
  /// May be null. Its column stride must be 1.
  FloatMatrix addend;
  float* result;
  std::int64_t result_stride;
  std::int64_t rows;
  std::int64_t columns;
};

/// Each element is summed in the order of its terms.
void multiply_block(const ProductBlock& block);

/// Copies a matrix to rows of `kMostColumns`, with zeros up to the end of the last vector.
void pack_right(FloatMatrix from, std::int64_t depth, std::int64_t columns, float* to);

/// From now on `multiply_block` uses vectors of at most this many floats.
void limit_product_lanes(int lanes);

}  // namespace heddle
