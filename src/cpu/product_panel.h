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

/// Some rows and columns of `result = addend + left * right`.
struct ProductPanel {
  /// How many rows and columns are computed at once.
  static constexpr std::int64_t kTileRows = 6;
  static constexpr std::int64_t kTileColumns = 64;
  /// With no more rows than this, a large product waits for its right matrix to come from memory.
  static constexpr std::int64_t kFewRows = 96;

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
/// The panel has at most `kTileColumns` columns.
void multiply_narrow(const ProductPanel& panel);

/// A wide panel copies its left matrix a slice at a time, to where all columns find it in L2.
struct WidePanel {
  static constexpr std::int64_t kMostRows = 86 * ProductPanel::kTileRows;
  static constexpr std::int64_t kSliceDepth = 256;
  static constexpr std::int64_t kScratchFloats = (kMostRows + 32) * (kSliceDepth + 32);
};

/// The same sums, for any number of columns.
void multiply_wide(const ProductPanel& panel, float* scratch);

}  // namespace heddle
