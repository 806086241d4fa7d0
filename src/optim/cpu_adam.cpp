#include "optim/cpu_adam.h"

#include <algorithm>
#include <cmath>

#include "compat/parallel.h"
#include "cpu/vectorised.h"
#include "cpu/zeros.h"

namespace heddle {
namespace {

constexpr std::int64_t kLeastUpdatedPerThread = 1 << 14;  // elements

HEDDLE_VECTORISED void update(const AdamArrays& arrays, std::int64_t first, std::int64_t end,
                              const AdamSettings& settings) {
  const auto step = static_cast<double>(arrays.step);
  const auto step_size = static_cast<float>(settings.lr / (1 - std::pow(settings.beta1, step)));
  const auto unbias = static_cast<float>(1 / std::sqrt(1 - std::pow(settings.beta2, step)));
  const auto shrink = static_cast<float>(settings.decouples_decay ? 1 - (settings.lr * settings.weight_decay) : 1);
  const auto pull = static_cast<float>(settings.decouples_decay ? 0 : settings.weight_decay);
  const auto new_in_average = static_cast<float>(1 - settings.beta1);
  const auto old_in_square = static_cast<float>(settings.beta2);
  const auto new_in_square = static_cast<float>(1 - settings.beta2);
  const auto epsilon = static_cast<float>(settings.epsilon);
  float* const weights = arrays.weights;
  const float* const gradients = arrays.gradients;
  float* const averages = arrays.averages;
  float* const squares = arrays.squares;
  const auto update_element = [&](std::int64_t i) __attribute__((always_inline)) {
    const float weight = weights[i];
    // A weight may be infinite, as in a mask, and zero times that is NaN.
    const float gradient = pull != 0 ? gradients[i] + (pull * weight) : gradients[i];
    const float average = averages[i] + (new_in_average * (gradient - averages[i]));
    const float square = (old_in_square * squares[i]) + (new_in_square * gradient * gradient);
    averages[i] = average;
    squares[i] = square;
    weights[i] = (shrink * weight) - (step_size * average / ((std::sqrt(square) * unbias) + epsilon));
  };
  // Without decay, a weight that has never had a gradient stays as it is. So do an embedding's rows that no sample has
  // named yet, and they need neither the arithmetic nor to be written.
  constexpr std::int64_t kRun = 64;
  const bool may_skip = settings.weight_decay == 0 && epsilon > 0 && std::isfinite(step_size) && std::isfinite(unbias);
  std::int64_t i = first;
  for (; i + kRun <= end; i += kRun) {
    if (may_skip && squares[i] == 0 && is_all_zeros(squares + i, kRun) && is_all_zeros(gradients + i, kRun) &&
        is_all_zeros(averages + i, kRun))
      continue;
    HEDDLE_INDEPENDENT_ITERATIONS
    for (std::int64_t k = 0; k < kRun; ++k) update_element(i + k);
  }
  for (; i < end; ++i) update_element(i);
}

}  // namespace

void update_adam_on_cpu(std::span<const AdamArrays> parameters, const AdamSettings& settings) {
  std::int64_t elements = 0;
  for (const AdamArrays& arrays : parameters) elements += arrays.elements;
  constexpr std::int64_t kPiece = 1 << 17;
  in_pieces(elements, threads_for(elements, kLeastUpdatedPerThread), kPiece, [&](std::int64_t first, std::int64_t end) {
    for (const AdamArrays& arrays : parameters) {
      if (first < arrays.elements && end > 0)
        update(arrays, std::max<std::int64_t>(first, 0), std::min(end, arrays.elements), settings);
      first -= arrays.elements;
      end -= arrays.elements;
    }
  });
}

}  // namespace heddle
