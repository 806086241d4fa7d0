#include "cpu/transpose.h"

#include <cstring>

#include "cpu/vectorised.h"

namespace heddle {
namespace {

constexpr int kSide = 16;

template <class T>
[[gnu::always_inline]] inline void transpose_square(const T* from, std::int64_t from_stride, T* to,
                                                    std::int64_t to_stride) {
  typedef T Row __attribute__((vector_size(kSide * sizeof(T))));  // NOLINT(modernize-use-using)
  Row rows[kSide];                                                // NOLINT(*-avoid-c-arrays)
  for (int i = 0; i < kSide; ++i) std::memcpy(&rows[i], from + (i * from_stride), sizeof(Row));
  // Interleaving the two halves rotates the bits of each element's position by one, and four rounds swap row and
  // column.
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Row mixed[kSide];  // NOLINT(*-avoid-c-arrays)
    for (int i = 0; i < kSide / 2; ++i) {
      const Row& a = rows[i];
      const Row& b = rows[i + (kSide / 2)];
      mixed[2 * i] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      mixed[(2 * i) + 1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
    for (int i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
  for (int i = 0; i < kSide; ++i) std::memcpy(to + (i * to_stride), &rows[i], sizeof(Row));
}

template <class T>
[[gnu::always_inline]] inline void transpose_as(const T* from, std::int64_t from_stride, T* to, std::int64_t to_stride,
                                                std::int64_t rows, std::int64_t columns) {
  if (rows < kSide || columns < kSide) {
    for (std::int64_t column = 0; column < columns; ++column) {
      for (std::int64_t row = 0; row < rows; ++row)
        std::memcpy(to + (column * to_stride) + row, from + (row * from_stride) + column, sizeof(T));
    }
    return;
  }
  // The last square of each side overlaps the one before it.
  for (std::int64_t down = 0; down < rows; down += kSide) {
    const std::int64_t row = down + kSide <= rows ? down : rows - kSide;
    for (std::int64_t across = 0; across < columns; across += kSide) {
      const std::int64_t column = across + kSide <= columns ? across : columns - kSide;
      transpose_square(from + (row * from_stride) + column, from_stride, to + (column * to_stride) + row, to_stride);
    }
  }
}

HEDDLE_VECTORISED void transpose_any(const void* from, std::int64_t from_stride, void* to, std::int64_t to_stride,
                                     std::int64_t rows, std::int64_t columns, std::size_t element_bytes) {
  if (element_bytes == 2) {
    transpose_as(static_cast<const std::uint16_t*>(from), from_stride, static_cast<std::uint16_t*>(to), to_stride, rows,
                 columns);
  } else {
    transpose_as(static_cast<const float*>(from), from_stride, static_cast<float*>(to), to_stride, rows, columns);
  }
}

}  // namespace

void transpose(const void* from, std::int64_t from_stride, void* to, std::int64_t to_stride, std::int64_t rows,
               std::int64_t columns, std::size_t element_bytes) {
  transpose_any(from, from_stride, to, to_stride, rows, columns, element_bytes);
}

}  // namespace heddle
