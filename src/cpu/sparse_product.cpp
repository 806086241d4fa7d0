// Compiled with contraction, which turns multiplications and additions into single instructions.

#include "cpu/sparse_product.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "cpu/transpose.h"

namespace heddle {
namespace {

constexpr std::int64_t kMaskDepth = 64;  // so much of the right matrix is 32 KiB, and stays in L1

#ifdef __x86_64__
/// Has a bit for each term of a row that is to be added.
using Mask = std::uint64_t;

constexpr std::int64_t kPackedColumns = ProductBlock::kMostColumns;
constexpr std::int64_t kPackedHalf = kMaskDepth * kPackedColumns;
constexpr int kRowVectors = 8;  // enough for two multipliers that take four cycles each

/// At most `kMaskDepth` terms of one tile's width of a panel.
struct Slice {
  /// Its left matrix has a column stride of 1, and its right one is two halves as `pack_right` leaves them.
  MatrixProduct product;
  const Mask* masks;
  /// The whole slice of the right matrix that is packed next. May be null.
  FloatMatrix upcoming;
};

[[gnu::always_inline]] inline std::uint32_t bits_of_non_zeros(const float* values, int count) {
  std::uint32_t bits = 0;
  for (int i = 0; i < count; ++i) bits |= static_cast<std::uint32_t>(values[i] != 0) << i;
  return bits;
}

/// Whole slices have their own copy of the loops, whose length the compiler then knows.
[[gnu::always_inline]] inline void find_terms(const MatrixProduct& product, Mask* masks) {
  const auto depth = static_cast<int>(product.depth);
  for (std::int64_t row = 0; row < product.rows; ++row) {
    const float* values = product.left.data + (row * product.left.row_stride);
    const auto first = [&](int count) __attribute__((always_inline)) {
      const Mask low = bits_of_non_zeros(values, std::min(count, 32));
      return count <= 32 ? low : low | (Mask{bits_of_non_zeros(values + 32, count - 32)} << 32);
    };
    masks[row] = depth == kMaskDepth ? first(kMaskDepth) : first(depth);
  }
}

/// Asks for one of `SparsePanel::kMostRows` parts of a slice of the right matrix.
[[gnu::always_inline]] inline void prefetch_part(FloatMatrix slice, std::int64_t part) {
  const float* start =
      (slice.column_stride == 1 ? slice.from(part / 2, part % 2 * kPackedColumns) : slice.from(0, part)).data;
  for (int i = 0; i < kPackedColumns; i += kLineFloats) __builtin_prefetch(start + i, 0, 2);
}

/// The sums of `kRowVectors` vectors of one row, in registers.
template <int Lanes>
struct RowSums {
  // NOLINTBEGIN(modernize-use-using, *-avoid-c-arrays)
  typedef float Vector __attribute__((vector_size(Lanes * sizeof(float))));
  typedef std::int32_t Bits __attribute__((vector_size(Lanes * sizeof(float))));
  typedef float Stored __attribute__((vector_size(Lanes * sizeof(float)), aligned(alignof(float)), may_alias));
  Vector sums[kRowVectors] = {};
  // NOLINTEND(modernize-use-using, *-avoid-c-arrays)

  [[gnu::always_inline]] static const float* line_of(const float* right, std::int64_t k) {
    const float* line = right + (k * kPackedColumns);
    asm("" : "+r"(line));  // with an index in its address, Intel's CPUs split each multiply-add in two
    return line;
  }

  [[gnu::always_inline]] void add_line(float factor, const float* line) {
#pragma GCC unroll 8
    for (int i = 0; i < kRowVectors; ++i) {
      const float* at = line + (i * Lanes / kPackedColumns * kPackedHalf) + (i * Lanes % kPackedColumns);
      sums[i] += factor * *reinterpret_cast<const Stored*>(at);
    }
  }

  [[gnu::always_inline]] void add_terms(Mask terms, const float* left, const float* right) {
    for (; terms != 0; terms &= terms - 1) {
      const std::int64_t k = std::countr_zero(terms);
      add_line(left[k], line_of(right, k));
    }
  }

  [[gnu::always_inline]] void store(const MatrixProduct& product, std::int64_t row, std::int64_t column) {
    if (const float* addend = product.addend.from(row, column).data) {
#pragma GCC unroll 8
      for (int i = 0; i < kRowVectors; ++i) sums[i] += reinterpret_cast<const Stored*>(addend)[i];
    }
    if (product.epilogue.relu || product.epilogue.gate.data != nullptr) {
#pragma GCC unroll 8
      for (int i = 0; i < kRowVectors; ++i) product.epilogue.apply<Bits>(sums[i], row, column + (i * Lanes));
    }
    float* result = product.result + (row * product.result_stride) + column;
#pragma GCC unroll 8
    for (int i = 0; i < kRowVectors; ++i) reinterpret_cast<Stored*>(result)[i] = sums[i];
  }

  [[gnu::always_inline]] static bool are_finite(const float* right, std::int64_t depth) {
    RowSums zeros;
    for (std::int64_t k = 0; k < depth; ++k) zeros.add_line(0, line_of(right, k));
#pragma GCC unroll 8
    for (int i = 1; i < kRowVectors; ++i) zeros.sums[0] += zeros.sums[i];
    std::array<float, Lanes> lanes{};
    std::memcpy(lanes.data(), zeros.sums, sizeof(lanes));
    return !std::isnan(std::accumulate(lanes.begin(), lanes.end(), 0.0F));
  }
};

/// With registers for two rows, the terms that both have load the right matrix once.
template <int Lanes, int Rows>
[[gnu::always_inline]] inline void multiply_slice(const Slice& slice, std::int64_t column) {
  using Sums = RowSums<Lanes>;
  const MatrixProduct& product = slice.product;
  const float* right = product.right.data + (column / kPackedColumns * kPackedHalf);
  // Zero times infinity is NaN, which must not be lost.
  const Mask forced = Sums::are_finite(right, product.depth) ? 0 : ~Mask{0} >> (kMaskDepth - product.depth);
  for (std::int64_t row = 0; row < product.rows; row += Rows) {
    for (int i = 0; i < Rows && column == 0 && slice.upcoming.data != nullptr; ++i)
      prefetch_part(slice.upcoming, row + i);
    const float* left = product.left.data + (row * product.left.row_stride);
    const Mask terms = slice.masks[row] | forced;
    Sums first;
    if (Rows == 1 || row + 1 == product.rows) {
      first.add_terms(terms, left, right);
      first.store(product, row, column);
      continue;
    }
    const float* next_left = left + product.left.row_stride;
    const Mask next_terms = slice.masks[row + 1] | forced;
    Sums second;
    for (Mask both = terms & next_terms; both != 0; both &= both - 1) {
      const std::int64_t k = std::countr_zero(both);
      const float* line = Sums::line_of(right, k);
      first.add_line(left[k], line);
      second.add_line(next_left[k], line);
    }
    first.add_terms(terms & ~next_terms, left, right);
    second.add_terms(next_terms & ~terms, next_left, right);
    first.store(product, row, column);
    second.store(product, row + 1, column);
  }
}

template <int Lanes, int Rows>
[[gnu::always_inline]] inline void multiply_in_slices(const MatrixProduct& panel) {
  constexpr std::int64_t kColumns = SparsePanel::kTileColumns;
  // NOLINTBEGIN(*-member-init)
  alignas(64) std::array<float, 2 * kPackedHalf> packed;
  alignas(64) std::array<float, SparsePanel::kMostRows * kMaskDepth> turned;
  std::array<Mask, SparsePanel::kMostRows> masks;
  // NOLINTEND(*-member-init)
  Slice slice{panel, masks.data(), {}};
  MatrixProduct& product = slice.product;
  product.right = {packed.data()};
  for (std::int64_t k = 0; k < panel.depth; k += kMaskDepth) {
    product.depth = std::min(kMaskDepth, panel.depth - k);
    product.left = panel.left.from(0, k);
    if (panel.left.column_stride != 1) {
      transpose(product.left.data, panel.left.column_stride, turned.data(), kMaskDepth, product.depth, panel.rows,
                sizeof(float));
      product.left = {turned.data(), kMaskDepth, 1};
    }
    find_terms(product, masks.data());
    for (std::int64_t column = 0; column < panel.columns; column += kColumns) {
      pack_right(panel.right.from(k, column), product.depth, kPackedColumns, packed.data());
      pack_right(panel.right.from(k, column + kPackedColumns), product.depth, kPackedColumns,
                 packed.data() + kPackedHalf);
      product.result = panel.result + column;
      product.addend = k == 0 ? panel.addend.from(0, column) : FloatMatrix{product.result, panel.result_stride, 1};
      product.epilogue = k + product.depth == panel.depth ? panel.epilogue.from(0, column) : Epilogue();
      const std::int64_t next_column = (column + kColumns) % panel.columns;
      const std::int64_t next_k = next_column == 0 ? k + kMaskDepth : k;
      slice.upcoming = next_k + kMaskDepth <= panel.depth ? panel.right.from(next_k, next_column) : FloatMatrix();
      for (std::int64_t part = 0; part < kColumns; part += kRowVectors * Lanes)
        multiply_slice<Lanes, Rows>(slice, part);
    }
  }
}

[[gnu::target("avx512f,fma,bmi")]] void multiply_with_avx512(const MatrixProduct& panel) {
  multiply_in_slices<16, 2>(panel);
}
[[gnu::target("avx2,fma,bmi")]] void multiply_with_avx2(const MatrixProduct& panel) { multiply_in_slices<8, 1>(panel); }
#endif

using SparseKernel = void (*)(const MatrixProduct& panel);

/// Null for other CPUs, where it has not been measured.
SparseKernel sparse_kernel() {
#ifdef __x86_64__
  const int lanes = __builtin_cpu_supports("bmi") ? product_lanes() : 0;
  if (lanes == 16) return multiply_with_avx512;
  if (lanes == 8) return multiply_with_avx2;
#endif
  return nullptr;
}

/// The share that is not zero in short runs of memory along the left matrix's diagonal.
double sampled_density(const MatrixProduct& product) {
  constexpr std::int64_t kRuns = 16;
  int non_zeros = 0;
  for (std::int64_t run = 0; run < kRuns; ++run) {
    const float* values =
        product.left
            .from(run * (product.rows - kLineFloats) / (kRuns - 1), run * (product.depth - kLineFloats) / (kRuns - 1))
            .data;
    for (int i = 0; i < kLineFloats; ++i) non_zeros += values[i] != 0 ? 1 : 0;
  }
  return static_cast<double>(non_zeros) / (kRuns * kLineFloats);
}

}  // namespace

bool suits_sparse_panels(const MatrixProduct& product) {
  constexpr double kMostDensity = 0.6;  // where dense tiles draw level
  constexpr std::int64_t kLeastRows = 64;
  // In a smaller one, packing is much of the work, and threads that shared one panel would each repeat it.
  const std::int64_t panels =
      divide_up(product.rows, SparsePanel::kMostRows) * (product.columns / SparsePanel::kTileColumns);
  const bool is_large_enough = panels > 1 && product.rows >= kLeastRows && product.depth >= kMaskDepth;
  return is_large_enough && !product.is_packed && (product.left.column_stride == 1 || product.left.row_stride == 1) &&
         sparse_kernel() != nullptr && sampled_density(product) < kMostDensity;
}

void multiply_sparse(const MatrixProduct& panel) { sparse_kernel()(panel); }

}  // namespace heddle
