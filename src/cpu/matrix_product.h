#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

#include "cpu/product_block.h"

namespace heddle {

/// `result = addend + left * right`.
struct MatrixProduct {
  /// With no more rows than this, fetching and packing the right matrix is much of the work.
  static constexpr std::int64_t kFewRows = 96;

  FloatMatrix left;
  FloatMatrix right;
  /// May be null. Its column stride must be 1.
  FloatMatrix addend;
  float* result;
  std::int64_t result_stride;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  /// Then `right.data` is what `pack_whole` wrote.
  bool is_packed = false;
  Epilogue epilogue = {};
};

/// Computes `count` products of one size, on as many threads as pay. Their number does not change the result.
void multiply(std::int64_t count, c10::function_ref<MatrixProduct(std::int64_t)> product);

void multiply_on_this_thread(const MatrixProduct& product);

/// Packs a right matrix once for several products.
void pack_whole(FloatMatrix right, std::int64_t depth, std::int64_t columns, float* to);
constexpr std::int64_t packed_floats(std::int64_t depth, std::int64_t columns) {
  return depth * divide_up(columns, ProductBlock::kMostColumns) * ProductBlock::kMostColumns;
}

/// False for what is nearly a product with a vector, or a few long dot products: BLAS has kernels for those.
bool suits_tiles(std::int64_t count, std::int64_t rows, std::int64_t depth, std::int64_t columns);

/// Whether its result is one row or column of dot products of adjacent elements, which needs no tiles.
bool is_dot_products(const MatrixProduct& product);

}  // namespace heddle
