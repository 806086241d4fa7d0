#include "cpu/matrix_product.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "compat/parallel.h"
#include "cpu/scratch.h"
#include "cpu/sparse_product.h"
#include "cpu/vectorised.h"

namespace heddle {
namespace {

constexpr std::int64_t kWidth = ProductBlock::kMostColumns;
constexpr std::int64_t kTileRows = ProductBlock::kTileRows;
constexpr std::int64_t kSliceDepth = 128;  // a slice of the right matrix is then 32 KiB, and stays in L1

// A wide panel copies its left matrix a slice at a time, to where all columns find it in L2.
constexpr std::int64_t kMostWideRows = 86 * kTileRows;
constexpr std::int64_t kWideDepth = 2 * kSliceDepth;  // a multiple, so that both kinds of panel round alike
constexpr std::int64_t kWideFloats = (kMostWideRows + 32) * (kWideDepth + 32);

// Sizes of products are in multiply-adds.
constexpr std::int64_t kLeastForWidePanels = std::int64_t{1} << 28;
constexpr std::int64_t kLeastMultipliedPerThread = std::int64_t{1} << 18;
constexpr std::int64_t kLeastDottedPerThread = std::int64_t{1} << 15;

MatrixProduct part_from(MatrixProduct product, std::int64_t row, std::int64_t column, std::int64_t most_rows,
                        std::int64_t most_columns) {
  product.left = product.left.from(row, 0);
  product.right =
      product.is_packed ? FloatMatrix{product.right.data + (column * product.depth)} : product.right.from(0, column);
  product.addend = product.addend.from(row, column);
  product.epilogue = product.epilogue.from(row, column);
  product.result += (row * product.result_stride) + column;
  product.rows = std::min(most_rows, product.rows - row);
  product.columns = std::min(most_columns, product.columns - column);
  return product;
}

/// Keeps the matrix's orientation. A stride that is a power of two would map all its lines to a few sets of the cache.
HEDDLE_VECTORISED FloatMatrix pack_left(FloatMatrix from, std::int64_t rows, std::int64_t depth, float* to) {
  const bool by_column = from.row_stride == 1 && from.column_stride != 1;
  const auto [lines, length] = by_column ? std::pair(depth, rows) : std::pair(rows, depth);
  const std::int64_t stride = (divide_up(length, kLineFloats) | 1) * kLineFloats;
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

/// The panel has at most `kWidth` columns.
void multiply_narrow(const MatrixProduct& panel) {
  alignas(64) std::array<float, kSliceDepth * kWidth> slice;  // NOLINT(*-member-init)
  for (std::int64_t k = 0; k < panel.depth; k += kSliceDepth) {
    const std::int64_t depth = std::min(kSliceDepth, panel.depth - k);
    if (!panel.is_packed) pack_right(panel.right.from(k, 0), depth, panel.columns, slice.data());
    const float* right = panel.is_packed ? panel.right.data + (k * kWidth) : slice.data();
    const FloatMatrix so_far = k == 0 ? panel.addend : FloatMatrix{panel.result, panel.result_stride, 1};
    const bool prefetches = !panel.is_packed && panel.rows <= MatrixProduct::kFewRows && panel.columns == kWidth &&
                            k + (2 * kSliceDepth) <= panel.depth;
    for (std::int64_t row = 0, end = 0; row < panel.rows; row = end) {
      end = prefetches && row + (2 * kTileRows) <= panel.rows ? row + kTileRows : panel.rows;
      if (prefetches) prefetch_slice(panel.right.from(k + kSliceDepth, 0), row, end, panel.rows);
      const ProductBlock::Term term{panel.left.from(row, k).data, right, depth};
      multiply_block({.terms = {&term, 1},
                      .left_row_stride = panel.left.row_stride,
                      .left_column_stride = panel.left.column_stride,
                      .addend = so_far.from(row, 0),
                      .result = panel.result + (row * panel.result_stride),
                      .result_stride = panel.result_stride,
                      .rows = end - row,
                      .columns = panel.columns,
                      .epilogue = k + depth == panel.depth ? panel.epilogue.from(row, 0) : Epilogue()});
    }
  }
}

/// The same product with the roles of rows and columns swapped. Its result must be one column.
MatrixProduct transposed(MatrixProduct product) {
  std::swap(product.left, product.right);
  std::swap(product.rows, product.columns);
  for (FloatMatrix* each : {&product.left, &product.right, &product.addend, &product.epilogue.gate})
    *each = each->transposed();
  return product;
}

/// `Count` elements of a result that is one row. Several at once keep the adders busy.
template <int Count>
[[gnu::always_inline]] inline void take_dot_products(const MatrixProduct& product, std::int64_t column) {
  // NOLINTBEGIN(modernize-use-using, *-avoid-c-arrays)
  typedef float Vector __attribute__((vector_size(8 * sizeof(float)), aligned(alignof(float)), may_alias));
  Vector sums[Count] = {};
  // NOLINTEND(modernize-use-using, *-avoid-c-arrays)
  const std::int64_t whole = product.depth / 8 * 8;
  const std::int64_t across = product.right.column_stride;
  const float* left = product.left.data;
  const float* right = product.right.data + (column * across);
  for (std::int64_t k = 0; k < whole; k += 8) {
#pragma GCC unroll 4
    for (int i = 0; i < Count; ++i)
      sums[i] +=
          *reinterpret_cast<const Vector*>(left + k) * *reinterpret_cast<const Vector*>(right + (i * across) + k);
  }
#pragma GCC unroll 4
  for (int i = 0; i < Count; ++i) {
    const auto half =
        __builtin_shufflevector(sums[i], sums[i], 0, 1, 2, 3) + __builtin_shufflevector(sums[i], sums[i], 4, 5, 6, 7);
    const auto quarter = half + __builtin_shufflevector(half, half, 2, 3, 2, 3);
    float sum = quarter[0] + quarter[1];
#pragma GCC unroll 7
    for (std::int64_t k = 0; k < (product.depth & 7); ++k) sum += left[whole + k] * right[(i * across) + whole + k];
    if (product.addend.data != nullptr) sum += *product.addend.from(0, column + i).data;
    product.epilogue.from(0, column + i).apply<std::int32_t>(sum, 0, 0);
    product.result[column + i] = sum;
  }
}

/// As dot products, which need no transposed copy of the right matrix.
HEDDLE_VECTORISED void multiply_row(const MatrixProduct product, std::int64_t first, std::int64_t end) {
  for (; first + 4 <= end; first += 4) take_dot_products<4>(product, first);
  for (; first < end; ++first) take_dot_products<1>(product, first);
}

void multiply_wide(const MatrixProduct& panel) {
  const Scratch<float> left(kWideFloats);
  MatrixProduct slice = panel;
  for (std::int64_t k = 0; k < panel.depth; k += kWideDepth) {
    slice.depth = std::min(kWideDepth, panel.depth - k);
    slice.left = pack_left(panel.left.from(0, k), panel.rows, slice.depth, left.data());
    slice.right = panel.right.from(k, 0);
    slice.epilogue = k + slice.depth == panel.depth ? panel.epilogue : Epilogue();
    if (k > 0) slice.addend = {panel.result, panel.result_stride, 1};
    multiply_on_this_thread(slice);
  }
}

/// Columns that fill no sparse tile go to dense ones.
void multiply_sparse_and_rest(const MatrixProduct& panel) {
  const std::int64_t whole = panel.columns / SparsePanel::kTileColumns * SparsePanel::kTileColumns;
  if (whole > 0) multiply_sparse(part_from(panel, 0, 0, panel.rows, whole));
  if (whole < panel.columns) multiply_on_this_thread(part_from(panel, 0, whole, panel.rows, panel.columns));
}

/// The size of the panels into which each of `count` results is cut.
struct Cut {
  std::int64_t rows;
  std::int64_t columns;
};

std::int64_t part_of(std::int64_t length, std::int64_t parts, std::int64_t tile) {
  return divide_up(length, parts * tile) * tile;
}

Cut narrow_cut(std::int64_t count, std::int64_t rows, std::int64_t columns, std::int64_t threads) {
  const std::int64_t panels = count * divide_up(columns, kWidth);
  // Panels that are too few to share evenly are cut into bands of rows, each of which packs the right matrix again.
  // So are many rows: elementwise loops divide them the same way, and each core then finds its own in its cache.
  const std::int64_t down = count == 1 && rows >= threads * MatrixProduct::kFewRows ? threads
                            : panels >= 4 * threads ? 1
                                                    : threads / std::gcd(threads, panels);
  return {part_of(rows, down, kTileRows), kWidth};
}

/// Each panel packs its parts of both matrices, so panels are as large and as square as an even share allows.
Cut wide_cut(std::int64_t count, std::int64_t rows, std::int64_t columns, std::int64_t threads) {
  std::int64_t down = divide_up(rows, kMostWideRows);
  std::int64_t across = 1;
  while (count * down * across % threads != 0 && count * down * across < 8 * threads)
    ++(rows / down > columns / across ? down : across);
  return {part_of(rows, down, kTileRows), part_of(columns, across, kWidth)};
}

/// Threads divide the columns if they can, since every band of rows packs the right matrix again.
Cut sparse_cut(std::int64_t count, std::int64_t rows, std::int64_t columns, std::int64_t threads) {
  constexpr std::int64_t kTile = SparsePanel::kTileColumns;
  constexpr std::int64_t kMostColumns = 4 * kTile;  // every slice adds to the result, which so stays in L2
  std::int64_t down = divide_up(rows, SparsePanel::kMostRows);
  std::int64_t across = divide_up(columns, kMostColumns);
  while (count * down * across % threads != 0 && count * down * across < 4 * threads)
    ++(columns / (across + 1) >= kTile ? across : down);
  return {part_of(rows, down, SparsePanel::kTileRows), part_of(columns, across, kTile)};
}

}  // namespace

void multiply(std::int64_t count, c10::function_ref<MatrixProduct(std::int64_t)> product) {
  const MatrixProduct any = product(0);
  const std::int64_t size = any.rows * any.depth * any.columns;
  if (count == 1 && is_dot_products(any)) {
    const MatrixProduct row = any.rows == 1 ? any : transposed(any);
    return in_parallel(row.columns, divide_up(kLeastDottedPerThread, row.depth),
                       [&](std::int64_t first, std::int64_t end) { multiply_row(row, first, end); });
  }
  const std::int64_t threads = threads_for(count * size, kLeastMultipliedPerThread);
  const bool is_wide =
      size >= kLeastForWidePanels && any.rows > MatrixProduct::kFewRows && any.columns > 2 * kWidth && !any.is_packed;
  const bool is_sparse = count == 1 && suits_sparse_panels(any);
  const Cut cut = (is_sparse ? sparse_cut : is_wide ? wide_cut : narrow_cut)(count, any.rows, any.columns, threads);
  const std::int64_t across = divide_up(any.columns, cut.columns);
  const std::int64_t tasks = count * across * divide_up(any.rows, cut.rows);
  in_pieces(tasks, threads, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t task = first; task < end; ++task) {
      const MatrixProduct panel = part_from(product(task / across % count), task / (count * across) * cut.rows,
                                            task % across * cut.columns, cut.rows, cut.columns);
      (is_sparse ? multiply_sparse_and_rest : is_wide ? multiply_wide : multiply_narrow)(panel);
    }
  });
}

void multiply_on_this_thread(const MatrixProduct& product) {
  for (std::int64_t column = 0; column < product.columns; column += kWidth)
    multiply_narrow(part_from(product, 0, column, product.rows, kWidth));
}

void pack_whole(FloatMatrix right, std::int64_t depth, std::int64_t columns, float* to) {
  constexpr std::int64_t kLeastPackedPerThread = 1 << 14;
  const std::int64_t grain = divide_up(kLeastPackedPerThread, depth * kWidth);
  in_parallel(divide_up(columns, kWidth), grain, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t column = first * kWidth; column < end * kWidth; column += kWidth)
      pack_right(right.from(0, column), depth, std::min(kWidth, columns - column), to + (column * depth));
  });
}

bool suits_tiles(std::int64_t count, std::int64_t rows, std::int64_t depth, std::int64_t columns) {
  constexpr std::int64_t kTiny = std::int64_t{1} << 14;
  const bool is_tiny = (std::min(rows, columns) < 4 ? count : 1) * rows * depth * columns <= kTiny;
  return is_tiny || (std::min(rows, columns) >= 8 && depth <= 4 * rows * columns);
}

bool is_dot_products(const MatrixProduct& product) {
  return (product.rows == 1 || (product.columns == 1 && product.result_stride == 1)) && !product.is_packed &&
         product.left.column_stride == 1 && product.right.row_stride == 1;
}

}  // namespace heddle
