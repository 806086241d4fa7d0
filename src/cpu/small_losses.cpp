#include "cpu/small_losses.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "cpu/float_math.h"
#include "cpu/vectorised.h"

namespace heddle {
namespace {

using ScoreBuffer = std::array<float, Scores::kMostElements>;

// Rows are too short for vectors, so these run over all of them at once.
HEDDLE_VECTORISED void take_exponentials(const float* __restrict from, std::int64_t count, float* __restrict to) {
  for (std::int64_t i = 0; i < count; ++i) to[i] = float_math::exp(from[i]);
}

HEDDLE_VECTORISED void take_logarithms(float* values, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) values[i] = float_math::log(values[i]);
}

/// Calls `visit` with the position of each counted sample's class.
template <class Visit>
void for_each_counted(const LikelihoodLoss& loss, const std::int64_t* classes, const Visit& visit) {
  for (std::int64_t row = 0; row < loss.shape.rows; ++row) {
    if (classes[row] == loss.ignored_class) continue;
    TORCH_CHECK_INDEX(classes[row] >= 0 && classes[row] < loss.shape.columns, "Target ", classes[row],
                      " is out of bounds.");
    visit((row * loss.shape.columns) + classes[row]);
  }
}

}  // namespace

void log_softmax(Scores shape, const float* input, float* output) {
  const auto [rows, columns] = shape;
  for (std::int64_t start = 0; start < rows * columns; start += columns) {
    float largest = input[start];
    for (std::int64_t i = start; i < start + columns; ++i) largest = std::max(largest, input[i]);
    for (std::int64_t i = start; i < start + columns; ++i) output[i] = input[i] - largest;
  }
  ScoreBuffer sums;  // NOLINT(*-member-init)
  take_exponentials(output, rows * columns, sums.data());
  for (std::int64_t row = 0; row < rows; ++row)
    sums[row] =
        static_cast<float>(std::accumulate(sums.begin() + (row * columns), sums.begin() + ((row + 1) * columns), 0.0));
  take_logarithms(sums.data(), rows);
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t i = row * columns; i < (row + 1) * columns; ++i) output[i] -= sums[row];
  }
}

void log_softmax_backward(Scores shape, const float* of_output, const float* output, float* of_input) {
  take_exponentials(output, shape.rows * shape.columns, of_input);
  for (std::int64_t start = 0; start < shape.rows * shape.columns; start += shape.columns) {
    const auto sum = static_cast<float>(std::accumulate(of_output + start, of_output + start + shape.columns, 0.0));
    for (std::int64_t i = start; i < start + shape.columns; ++i) of_input[i] = of_output[i] - (of_input[i] * sum);
  }
}

void LikelihoodLoss::forward(const float* input, const std::int64_t* classes, float& loss, float& count) const {
  double sum = 0;
  count = 0;
  for_each_counted(*this, classes, [&](std::int64_t position) {
    sum -= input[position];
    ++count;
  });
  loss = static_cast<float>(is_mean ? sum / count : sum);
}

void LikelihoodLoss::backward(float of_loss, const std::int64_t* classes, float count, float* of_input) const {
  std::fill_n(of_input, shape.rows * shape.columns, 0.0F);
  for_each_counted(*this, classes,
                   [&](std::int64_t position) { of_input[position] = -(is_mean ? of_loss / count : of_loss); });
}

}  // namespace heddle
