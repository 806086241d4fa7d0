// Compiled with contraction, which turns the tile's multiplications and additions into single instructions.

#include "cpu/product_block.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <utility>

#include "cpu/transpose.h"
#include "cpu/vectorised.h"

namespace heddle {
namespace {

constexpr int kPackedWidth = ProductBlock::kMostColumns;
constexpr int kMostLanes = 16;

/// Stores the first `count` columns of rows of `Lanes` sums, in pieces of `Width`, half that, and so on.
template <int Width, int Lanes>
[[gnu::always_inline]] inline void store_pieces(const float* sums, int rows, std::int64_t count, FloatMatrix addend,
                                                const Epilogue& epilogue, float* result, std::int64_t result_stride) {
  // NOLINTBEGIN(modernize-use-using)
  typedef float Vector __attribute__((vector_size(Width * sizeof(float))));
  typedef float Piece __attribute__((vector_size(Width * sizeof(float)), aligned(alignof(float)), may_alias));
  typedef std::int32_t Bits __attribute__((vector_size(Width * sizeof(float))));
  // NOLINTEND(modernize-use-using)
  const std::int64_t taken = count & Width;
#pragma GCC unroll 1
  for (int row = 0; row < rows && taken != 0; ++row) {
    Vector sum = *reinterpret_cast<const Piece*>(sums + (row * Lanes));
    if (addend.data != nullptr) sum += *reinterpret_cast<const Piece*>(addend.data + (row * addend.row_stride));
    epilogue.apply<Bits>(sum, row, 0);
    *reinterpret_cast<Piece*>(result + (row * result_stride)) = sum;
  }
  if constexpr (Width > 1)
    store_pieces<Width / 2, Lanes>(sums + taken, rows, count, addend.from(0, taken), epilogue.from(0, taken),
                                   result + taken, result_stride);
}

/// The part of a block from `row` and `column` on, with all its sums in registers.
template <int Lanes, int Rows, int Vectors>
[[gnu::always_inline]] inline void multiply_tile(const ProductBlock& block, std::int64_t row, std::int64_t column) {
  // NOLINTBEGIN(modernize-use-using)
  typedef float Vector __attribute__((vector_size(Lanes * sizeof(float))));
  typedef std::int32_t Bits __attribute__((vector_size(Lanes * sizeof(float))));
  typedef float Stored __attribute__((vector_size(Lanes * sizeof(float)), aligned(alignof(float)), may_alias));
  // NOLINTEND(modernize-use-using)
  const std::int64_t down = block.left_row_stride;
  const std::int64_t along = block.left_column_stride;
  // Loops over rows that need no sums are not unrolled, as GCC would compute all their addresses first, and spill them.
  const auto prefetch = [](FloatMatrix tile) __attribute__((always_inline)) {
#pragma GCC unroll 1
    for (int r = 0; r < Rows; ++r, tile.data += tile.row_stride) {
      for (int v = 0; v < Vectors * Lanes; v += kMostLanes) __builtin_prefetch(tile.data + v);
    }
  };
  prefetch({block.result + (row * block.result_stride) + column, block.result_stride});
  if (block.epilogue.gate.data != nullptr) prefetch(block.epilogue.gate.from(row, column));
  Vector sums[Rows][Vectors];  // NOLINT(*-avoid-c-arrays)
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = Vector{};
  for (const ProductBlock::Term& term : block.terms) {
    const float* left = term.left + (row * down);
    const float* right = term.right + column;
    for (const float* end = right + (term.depth * kPackedWidth); right != end; left += along, right += kPackedWidth) {
#pragma GCC unroll 24
      for (int i = 0; i < Rows * Vectors; ++i)
        sums[i / Vectors][i % Vectors] +=
            left[i / Vectors * down] * reinterpret_cast<const Stored*>(right)[i % Vectors];
    }
  }
  const FloatMatrix addend = block.addend.from(row, column);
  const Epilogue epilogue = block.epilogue.from(row, column);
  const std::int64_t result_stride = block.result_stride;
  float* const result = block.result + (row * result_stride) + column;
  const std::int64_t rest = block.columns - column - ((Vectors - 1) * Lanes);
  // Each choice is made once for the tile.
  const auto finish = [&]<int Whole>() __attribute__((always_inline)) {
    if (addend.data != nullptr) {
#pragma GCC unroll 24
      for (int i = 0; i < Rows * Whole; ++i)
        sums[i / Whole][i % Whole] +=
            reinterpret_cast<const Stored*>(addend.data + (i / Whole * addend.row_stride))[i % Whole];
    }
    if (epilogue.relu) {
#pragma GCC unroll 24
      for (int i = 0; i < Rows * Whole; ++i)
        Epilogue::clear_unless_positive<Bits>(sums[i / Whole][i % Whole], &sums[i / Whole][i % Whole]);
    } else if (epilogue.gate.data != nullptr) {
#pragma GCC unroll 24
      for (int i = 0; i < Rows * Whole; ++i)
        Epilogue::clear_unless_positive<Bits>(
            sums[i / Whole][i % Whole],
            epilogue.gate.data + (i / Whole * epilogue.gate.row_stride) + (i % Whole * Lanes));
    }
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Whole; ++i)
      reinterpret_cast<Stored*>(result + (i / Whole * result_stride))[i % Whole] = sums[i / Whole][i % Whole];
  };
  if (rest >= Lanes) return finish.template operator()<Vectors>();
  if constexpr (Vectors > 1) finish.template operator()<Vectors - 1>();
  float partial[Rows * Lanes];  // NOLINT(*-avoid-c-arrays)
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) *reinterpret_cast<Stored*>(partial + (r * Lanes)) = sums[r][Vectors - 1];
  const std::int64_t last = (Vectors - 1) * Lanes;
  store_pieces<Lanes / 2, Lanes>(partial, Rows, rest, addend.from(0, last), epilogue.from(0, last), result + last,
                                 result_stride);
}

// Each has as many vectors in a row as its registers allow.
struct BaselineTiles {
  static constexpr int kLanes = 4;
#ifdef __aarch64__
  static constexpr int kVectors = 4;
#else
  static constexpr int kVectors = 2;
#endif
  template <int Rows, int Vectors>
  static void multiply(const ProductBlock& block, std::int64_t row, std::int64_t column) {
    multiply_tile<kLanes, Rows, Vectors>(block, row, column);
  }
};

#ifdef __x86_64__
struct Avx2Tiles {
  static constexpr int kLanes = 8;
  static constexpr int kVectors = 2;
  template <int Rows, int Vectors>
  [[gnu::target("avx2,fma")]] static void multiply(const ProductBlock& block, std::int64_t row, std::int64_t column) {
    multiply_tile<kLanes, Rows, Vectors>(block, row, column);
  }
};

struct Avx512Tiles {
  static constexpr int kLanes = 16;
  static constexpr int kVectors = 4;
  template <int Rows, int Vectors>
  [[gnu::target("avx512f,fma")]] static void multiply(const ProductBlock& block, std::int64_t row,
                                                      std::int64_t column) {
    multiply_tile<kLanes, Rows, Vectors>(block, row, column);
  }
};
#endif

template <class Tiles>
void multiply_in_tiles(const ProductBlock& block) {
  constexpr std::int64_t kRows = ProductBlock::kTileRows;
  constexpr std::int64_t kColumns = Tiles::kLanes * Tiles::kVectors;
  static constexpr auto kTable = []<int... I>(std::integer_sequence<int, I...>) {
    return std::array{&Tiles::template multiply<(I / Tiles::kVectors) + 1, (I % Tiles::kVectors) + 1>...};
  }(std::make_integer_sequence<int, kRows * Tiles::kVectors>());
  for (std::int64_t row = 0, rows = 0; row < block.rows; row += rows) {
    // A tile of one or two rows has too few sums to keep the multipliers busy.
    const std::int64_t left = block.rows - row;
    rows = left > kRows && left <= kRows + 2 ? 4 : std::min(left, kRows);
    for (std::int64_t column = 0; column < block.columns; column += kColumns) {
      const std::int64_t vectors = divide_up(std::min(kColumns, block.columns - column), Tiles::kLanes);
      kTable[((rows - 1) * Tiles::kVectors) + vectors - 1](block, row, column);
    }
  }
}

std::atomic<int> most_lanes = kMostLanes;

HEDDLE_VECTORISED void pack_rows(FloatMatrix from, std::int64_t depth, std::int64_t columns, float* to) {
  const std::int64_t whole = columns / kMostLanes * kMostLanes;
  for (std::int64_t k = 0; k < depth && whole < columns; ++k)
    std::memset(to + (k * kPackedWidth) + whole, 0, kMostLanes * sizeof(float));
  if (from.row_stride == 1 && from.column_stride != 1)
    return transpose(from.data, from.column_stride, to, kPackedWidth, columns, depth, sizeof(float));
  for (std::int64_t k = 0; k < depth; ++k, to += kPackedWidth) {
    const float* row = from.data + (k * from.row_stride);
    std::int64_t i = 0;
    for (; i < whole && from.column_stride == 1; i += kMostLanes)
      std::memcpy(to + i, row + i, kMostLanes * sizeof(float));  // inlined
    for (; i < columns; ++i) to[i] = row[i * from.column_stride];
  }
}

}  // namespace

int product_lanes() {
#ifdef __x86_64__
  const int lanes = most_lanes.load(std::memory_order_relaxed);
  if (lanes >= Avx512Tiles::kLanes && __builtin_cpu_supports("avx512f")) return Avx512Tiles::kLanes;
  if (lanes >= Avx2Tiles::kLanes && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return Avx2Tiles::kLanes;
#endif
  return BaselineTiles::kLanes;
}

void multiply_block(const ProductBlock& block) {
#ifdef __x86_64__
  const int lanes = product_lanes();
  if (lanes == Avx512Tiles::kLanes) return multiply_in_tiles<Avx512Tiles>(block);
  if (lanes == Avx2Tiles::kLanes) return multiply_in_tiles<Avx2Tiles>(block);
#endif
  multiply_in_tiles<BaselineTiles>(block);
}

void pack_right(FloatMatrix from, std::int64_t depth, std::int64_t columns, float* to) {
  pack_rows(from, depth, columns, to);
}

void limit_product_lanes(int lanes) { most_lanes = lanes; }

}  // namespace heddle
