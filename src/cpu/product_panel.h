#pragma once

#include <cstdint>

namespace heddle {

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

/// Up to `kMostColumns` columns of `result = addend + left * right`.
struct ProductPanel {
  static constexpr std::int64_t kMostColumns = 64;
  /// How many rows are computed at once.
  static constexpr std::int64_t kTileRows = 6;

  FloatMatrix left;
  /// One of its strides must be 1.
  FloatMatrix right;
  /// May be null. Its column stride must be 1.
  FloatMatrix addend;
  float* result;
  std::int64_t result_stride;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
};

/// Each element is summed in the order of its terms, however the product was divided into panels.
/// Fast only with AVX-512. Other CPUs get plain loops, so that the callers can be tested anywhere.
void multiply(const ProductPanel& panel);

}  // namespace heddle
