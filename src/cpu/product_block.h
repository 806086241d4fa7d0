#pragma once

#include <cstdint>
#include <span>

namespace heddle {

constexpr std::int64_t divide_up(std::int64_t value, std::int64_t divisor) { return (value + divisor - 1) / divisor; }

/// In one line of the cache.
inline constexpr int kLineFloats = 16;

/// Strides are in elements.
struct FloatMatrix {
  const float* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  [[nodiscard]] FloatMatrix from(std::int64_t row, std::int64_t column) const {
    if (data == nullptr) return *this;
    return {data + (row * row_stride) + (column * column_stride), row_stride, column_stride};
  }
  [[nodiscard]] FloatMatrix transposed() const { return {data, column_stride, row_stride}; }
};

/// What becomes of a product's elements before they are stored.
struct Epilogue {
  /// Negative ones become 0.
  bool relu = false;
  /// Otherwise, if this is not null, so do those whose element here is at most 0, as in ReLU's gradient. Its column
  /// stride must be 1.
  FloatMatrix gate = {};

  [[nodiscard]] Epilogue from(std::int64_t row, std::int64_t column) const { return {relu, gate.from(row, column)}; }

  /// `Bits` has as many 32-bit integers as `sum` and `judge` have floats. It works on those, because GCC compares wide
  /// vectors one lane at a time in code that it inlines from a narrower target. NaN clears nothing.
  template <class Bits, class Sum>
  [[gnu::always_inline]] static void clear_unless_positive(Sum& sum, const void* judge) {
    Bits bits;
    Bits judged;
    __builtin_memcpy(&bits, &sum, sizeof(bits));
    __builtin_memcpy(&judged, judge, sizeof(judged));
    const Bits size = judged & 0x7FFFFFFF;
    const Bits is_not_positive = judged | (size - 1);
    const Bits is_number = size - 0x7F800001;
    bits &= ~((is_not_positive & is_number) >> 31);
    __builtin_memcpy(&sum, &bits, sizeof(bits));
  }

  template <class Bits, class Sum>
  [[gnu::always_inline]] void apply(Sum& sum, std::int64_t row, std::int64_t column) const {
    if (relu) return clear_unless_positive<Bits>(sum, &sum);
    if (gate.data != nullptr) clear_unless_positive<Bits>(sum, gate.from(row, column).data);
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
  Epilogue epilogue = {};
};

/// Each element is summed in the order of its terms.
void multiply_block(const ProductBlock& block);

/// Copies a matrix to rows of `kMostColumns`, with zeros up to the end of the last vector.
void pack_right(FloatMatrix from, std::int64_t depth, std::int64_t columns, float* to);

/// How many floats the vectors of products hold.
int product_lanes();
/// From now on they hold at most this many.
void limit_product_lanes(int lanes);

}  // namespace heddle
