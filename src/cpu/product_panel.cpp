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

constexpr int kWidth = ProductPanel::kTileColumns;
constexpr std::int64_t kSliceDepth = 128;  // a slice of the right matrix is then 32 KiB, and stays in L1
constexpr int kLineFloats = 16;
static_assert(WidePanel::kSliceDepth % kSliceDepth == 0, "so that both kinds of panel round alike");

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
  for (int row = 0; row < Rows; ++row) {
    for (int v = 0; v < Vectors; ++v) __builtin_prefetch(tile.result + (row * tile.result_stride) + (v * kLanes), 1);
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

/// Keeps the matrix's orientation. A stride that is a power of two would map all its lines to a few sets of the cache.
HEDDLE_VECTORISED FloatMatrix pack_left(FloatMatrix from, std::int64_t rows, std::int64_t depth, float* to) {
  const bool by_column = from.row_stride == 1 && from.column_stride != 1;
  const auto [lines, length] = by_column ? std::pair(depth, rows) : std::pair(rows, depth);
  const std::int64_t stride = (((length + kLineFloats - 1) / kLineFloats) | 1) * kLineFloats;
  for (std::int64_t line = 0; line < lines; ++line) {
    const float* source = (by_column ? from.from(0, line) : from.from(line, 0)).data;
    if (by_column || from.column_stride == 1) {
      std::copy_n(source, length, to + (line * stride));
    } else {
      for (std::int64_t i = 0; i < length; ++i) to[(line * stride) + i] = source[i * from.column_stride];
    }
  }
  return by_column ? FloatMatrix{to, 1, stride} : FloatMatrix{to, stride, 1};
}

/// Asks for the part from `begin` to `end`, in units of 1 / `whole`, of a full slice of the right matrix.
void prefetch_slice(FloatMatrix slice, std::int64_t begin, std::int64_t end, std::int64_t whole) {
  const bool by_column = slice.column_stride != 1;
  const std::int64_t lines = by_column ? kWidth : kSliceDepth;
  for (std::int64_t line = begin * lines / whole; line < end * lines / whole; ++line) {
    const float* start = (by_column ? slice.from(0, line) : slice.from(line, 0)).data;
    for (std::int64_t i = 0; i < kWidth * kSliceDepth / lines; i += kLineFloats) __builtin_prefetch(start + i, 0, 2);
  }
}

}  // namespace

void multiply_wide(const ProductPanel& panel, float* scratch) {
  ProductPanel part = panel;
  for (std::int64_t k = 0; k < panel.depth; k += WidePanel::kSliceDepth) {
    part.depth = std::min(WidePanel::kSliceDepth, panel.depth - k);
    part.left = pack_left(panel.left.from(0, k), panel.rows, part.depth, scratch);
    const FloatMatrix so_far = k == 0 ? panel.addend : FloatMatrix{panel.result, panel.result_stride, 1};
    for (std::int64_t column = 0; column < panel.columns; column += kWidth) {
      part.right = panel.right.from(k, column);
      part.addend = so_far.from(0, column);
      part.result = panel.result + column;
      part.columns = std::min<std::int64_t>(kWidth, panel.columns - column);
      multiply_narrow(part);
    }
  }
}

void multiply_narrow(const ProductPanel& panel) {
  alignas(64) std::array<float, kSliceDepth * kWidth> slice;  // NOLINT(*-member-init)
  ProductPanel tile = panel;
  tile.right = {slice.data(), kWidth, 1};
  for (std::int64_t k = 0; k < panel.depth; k += kSliceDepth) {
    tile.depth = std::min(kSliceDepth, panel.depth - k);
    pack(panel.right.from(k, 0), tile.depth, panel.columns, slice.data());
    const FloatMatrix so_far = k == 0 ? panel.addend : FloatMatrix{panel.result, panel.result_stride, 1};
    const bool prefetches =
        panel.rows <= ProductPanel::kFewRows && panel.columns == kWidth && k + (2 * kSliceDepth) <= panel.depth;
    for (std::int64_t row = 0; row < panel.rows; row += ProductPanel::kTileRows) {
      tile.left = panel.left.from(row, k);
      tile.addend = so_far.from(row, 0);
      tile.result = panel.result + (row * panel.result_stride);
      tile.rows = std::min(ProductPanel::kTileRows, panel.rows - row);
      if (prefetches) prefetch_slice(panel.right.from(k + kSliceDepth, 0), row, row + tile.rows, panel.rows);
      multiply_tile(tile);
    }
  }
}

}  // namespace heddle
