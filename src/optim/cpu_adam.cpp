#include "optim/cpu_adam.h"

#include <algorithm>
#include <cmath>

#include "compat/parallel.h"
#include "cpu/vectorised.h"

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
  const auto [weights, gradients, averages, squares, elements, count] = arrays;
  for (std::int64_t i = first; i < end; ++i) {
    const float weight = weights[i];
    // A weight may be infinite, as in a mask, and zero times that is NaN.
    const float gradient = pull != 0 ? gradients[i] + (pull * weight) : gradients[i];
    const float average = averages[i] + (new_in_average * (gradient - averages[i]));
    const float square = (old_in_square * squares[i]) + (new_in_square * gradient * gradient);
    averages[i] = average;
    squares[i] = square;
    weights[i] = (shrink * weight) - (step_size * average / ((std::sqrt(square) * unbias) + epsilon));
  }
}

}  // namespace

void update_adam_on_cpu(std::span<const AdamArrays> parameters, const AdamSettings& settings) {
  std::int64_t elements = 0;
  for (const AdamArrays& arrays : parameters) elements += arrays.elements;
  in_parallel(elements, kLeastUpdatedPerThread, [&](std::int64_t first, std::int64_t end) {
    for (const AdamArrays& arrays : parameters) {
      if (first < arrays.elements && end > 0)
        update(arrays, std::max<std::int64_t>(first, 0), std::min(end, arrays.elements), settings);
      first -= arrays.elements;
      end -= arrays.elements;
    }
  });
}

}  // namespace heddle
