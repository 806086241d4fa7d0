#include "cpu/product_panel.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "cpu/transpose.h"
#include "cpu/vectorised.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace heddle {
namespace {

constexpr int kWidth = ProductPanel::kMostColumns;
constexpr std::int64_t kSliceDepth = 128;  // a slice of the right matrix is then 32 KiB, and stays in L1

#ifdef __x86_64__
constexpr int kLanes = 16;
constexpr int kMostVectors = kWidth / kLanes;

/// With all its sums in registers.
template <int Rows, int Vectors>
[[gnu::target("avx512f")]] void multiply_wide_tile(const ProductPanel& tile) {
  __mmask16 lanes[Vectors];    // NOLINT(*-avoid-c-arrays)
  __m512 sums[Rows][Vectors];  // NOLINT(*-avoid-c-arrays)
  for (int v = 0; v < Vectors; ++v) lanes[v] = v + 1 < Vectors ? 0xFFFF : (1U << (tile.columns - (v * kLanes))) - 1;
  for (int row = 0; row < Rows; ++row) {
    for (int v = 0; v < Vectors; ++v) sums[row][v] = _mm512_setzero_ps();
  }
  const float* left = tile.left.data;
  const float* right = tile.right.data;
  for (std::int64_t k = 0; k < tile.depth; ++k) {
    __m512 terms[Vectors];  // NOLINT(*-avoid-c-arrays)
    for (int v = 0; v < Vectors; ++v) terms[v] = _mm512_maskz_loadu_ps(lanes[v], right + (k * kWidth) + (v * kLanes));
    for (int row = 0; row < Rows; ++row) {
      const __m512 factor = _mm512_set1_ps(left[(row * tile.left.row_stride) + (k * tile.left.column_stride)]);
      for (int v = 0; v < Vectors; ++v) sums[row][v] = _mm512_fmadd_ps(factor, terms[v], sums[row][v]);
    }
  }
  const FloatMatrix addend = tile.addend;
  float* const result = tile.result;
  const std::int64_t result_stride = tile.result_stride;
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      __m512 sum = sums[row][v];
      if (addend.data != nullptr)
        sum =
            _mm512_add_ps(sum, _mm512_maskz_loadu_ps(lanes[v], addend.data + (row * addend.row_stride) + (v * kLanes)));
      _mm512_mask_storeu_ps(result + (row * result_stride) + (v * kLanes), lanes[v], sum);
    }
  }
}

constexpr auto kTiles = []<int... I>(std::integer_sequence<int, I...>) {
  return std::array{&multiply_wide_tile<(I / kMostVectors) + 1, (I % kMostVectors) + 1>...};
}(std::make_integer_sequence<int, ProductPanel::kTileRows * kMostVectors>());
#endif

void multiply_tile(const ProductPanel& tile) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f"))
    return kTiles[((tile.rows - 1) * kMostVectors) + ((tile.columns - 1) / kLanes)](tile);
#endif
  for (std::int64_t row = 0; row < tile.rows; ++row) {
    for (std::int64_t column = 0; column < tile.columns; ++column) {
      float sum = 0;
      for (std::int64_t k = 0; k < tile.depth; ++k)
        sum += *tile.left.from(row, k).data * *tile.right.from(k, column).data;
      if (tile.addend.data != nullptr) sum += *tile.addend.from(row, column).data;
      tile.result[(row * tile.result_stride) + column] = sum;
    }
  }
}

HEDDLE_VECTORISED void pack(FloatMatrix from, std::int64_t depth, std::int64_t columns, float* to) {
  if (from.column_stride != 1)
    return transpose(from.data, from.column_stride, to, kWidth, columns, depth, sizeof(float));
  for (std::int64_t k = 0; k < depth; ++k) {
    if (columns == kWidth) {
      std::memcpy(to + (k * kWidth), from.data + (k * from.row_stride), kWidth * sizeof(float));  // inlined
    } else {
      std::copy_n(from.data + (k * from.row_stride), columns, to + (k * kWidth));
    }
  }
}

}  // namespace

void multiply(const ProductPanel& panel) {
  alignas(64) std::array<float, kSliceDepth * kWidth> slice;  // NOLINT(*-member-init)
  ProductPanel tile = panel;
  tile.right = {slice.data(), kWidth, 1};
  for (std::int64_t k = 0; k < panel.depth; k += kSliceDepth) {
    tile.depth = std::min(kSliceDepth, panel.depth - k);
    pack(panel.right.from(k, 0), tile.depth, panel.columns, slice.data());
    const FloatMatrix so_far = k == 0 ? panel.addend : FloatMatrix{panel.result, panel.result_stride, 1};
    for (std::int64_t row = 0; row < panel.rows; row += ProductPanel::kTileRows) {
      tile.left = panel.left.from(row, k);
      tile.addend = so_far.from(row, 0);
      tile.result = panel.result + (row * panel.result_stride);
      tile.rows = std::min(ProductPanel::kTileRows, panel.rows - row);
      multiply_tile(tile);
    }
  }
}

}  // namespace heddle
