#include "cpu/column_sums.h"

#include <algorithm>
#include <vector>

#include "compat/bfloat16.h"
#include "compat/parallel.h"
#include "cpu/product_block.h"
#include "cpu/scratch.h"
#include "cpu/vectorised.h"

namespace heddle {
namespace {

template <int Rows, class T>
[[gnu::always_inline]] inline void add_rows(const Columns& shape, const Summands& summands, std::int64_t row,
                                            double* __restrict plain, double* __restrict products) {
  const std::int64_t down = shape.row_stride;
  const T* first = static_cast<const T*>(summands.first) + (row * down);
  if (summands.second == nullptr) {
    for (std::int64_t i = 0; i < shape.columns; ++i) {
      float sum = 0;
      for (int r = 0; r < Rows; ++r) sum += static_cast<float>(first[(r * down) + i]);
      plain[i] += sum;
    }
    return;
  }
  // A variance is a difference of two such sums, so no part of them may be in floats.
  const T* second = static_cast<const T*>(summands.second) + (row * down);
  for (std::int64_t i = 0; i < shape.columns; ++i) {
    double sum = 0;
    double product = 0;
    for (int r = 0; r < Rows; ++r) {
      const double term = static_cast<float>(first[(r * down) + i]);
      sum += term;
      product += term * (static_cast<float>(second[(r * down) + i]) - summands.centre[i]);
    }
    plain[i] += sum;
    products[i] += product;
  }
}

template <class T>
[[gnu::always_inline]] inline void add_all_as(const Columns& shape, const Summands& summands, double* plain,
                                              double* products) {
  constexpr int kAtOnce = 4;
  std::int64_t row = 0;
  for (; row + kAtOnce <= shape.rows; row += kAtOnce) add_rows<kAtOnce, T>(shape, summands, row, plain, products);
  for (; row < shape.rows; ++row) add_rows<1, T>(shape, summands, row, plain, products);
}

HEDDLE_VECTORISED void add_all(Columns shape, Summands summands, double* plain, double* products) {
  shape.is_bfloat16 ? add_all_as<c10::BFloat16>(shape, summands, plain, products)
                    : add_all_as<float>(shape, summands, plain, products);
}

HEDDLE_VECTORISED void add_run(const float* __restrict terms, std::int64_t count, float* __restrict sums) {
  for (std::int64_t i = 0; i < count; ++i) sums[i] += terms[i];
}

/// Takes `rows` short rows for one, which then fills whole vectors.
void sum_folded(const Columns& shape, const Summands& summands, std::int64_t rows, double* sums) {
  const std::int64_t width = rows * shape.columns;
  const bool has_products = summands.second != nullptr;
  std::vector<float> centre(has_products ? width : 0);
  for (std::size_t i = 0; i < centre.size(); ++i) centre[i] = summands.centre[i % shape.columns];
  std::vector<double> folded(has_products ? 2 * width : width);
  sum_columns({shape.rows / rows, width, width, shape.is_bfloat16}, {summands.first, summands.second, centre.data()},
              folded.data());
  std::fill_n(sums, folded.size() / rows, 0.0);
  for (std::int64_t i = 0; i < std::ssize(folded); ++i)
    sums[(i / width * shape.columns) + (i % shape.columns)] += folded[i];
}

}  // namespace

void add_floats(const float* terms, std::int64_t count, float* sums) { add_run(terms, count, sums); }

void add_column_sums(const Columns& shape, const Summands& summands, double* plain, double* products) {
  add_all(shape, summands, plain, products);
}

void sum_columns(const Columns& shape, const Summands& summands, double* sums) {
  constexpr std::int64_t kFolded = 16;
  if (shape.columns < 2 * kFolded && shape.row_stride == shape.columns && shape.rows % kFolded == 0 &&
      shape.rows > kFolded * kFolded)
    return sum_folded(shape, summands, kFolded, sums);
  constexpr std::int64_t kLeastSummedPerThread = 1 << 14;
  const std::int64_t count = shape.columns * (summands.second != nullptr ? 2 : 1);
  std::fill_n(sums, count, 0.0);
  const std::int64_t parts = std::min(shape.rows, threads_for(shape.rows * count, kLeastSummedPerThread));
  if (parts == 1) return add_all(shape, summands, sums, sums + shape.columns);

  const std::int64_t stride = divide_up(count, 16) * 16;  // threads share no line of the cache
  const Scratch<double> partial(parts * stride);
  in_parallel(parts, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t part = first; part < end; ++part) {
      const std::int64_t row = shape.rows * part / parts;
      const std::int64_t bytes = row * shape.row_stride * (shape.is_bfloat16 ? 2 : 4);
      const auto from_row = [&](const void* data) {
        return data != nullptr ? static_cast<const std::byte*>(data) + bytes : nullptr;
      };
      double* own = partial.data() + (part * stride);
      std::fill_n(own, count, 0.0);
      add_all({(shape.rows * (part + 1) / parts) - row, shape.row_stride, shape.columns, shape.is_bfloat16},
              {from_row(summands.first), from_row(summands.second), summands.centre}, own, own + shape.columns);
    }
  });
  for (std::int64_t part = 0; part < parts; ++part) {
    for (std::int64_t i = 0; i < count; ++i) sums[i] += partial.data()[(part * stride) + i];
  }
}

}  // namespace heddle
