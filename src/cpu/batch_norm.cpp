// LibTorch normalises one channel of one sample at a time, which on a small map is too short for its vector loops.
// Here a batch is a matrix with a row for each sample, and the loops run along its rows, across many channels.

#include <ATen/core/Tensor.h>
#include <ATen/ops/native_batch_norm_backward_ops.h>
#include <ATen/ops/native_batch_norm_ops.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "compat/bfloat16.h"
#include "compat/parallel.h"
#include "compat/tensor.h"
#include "cpu/column_sums.h"
#include "cpu/kernels.h"
#include "cpu/reroute.h"
#include "cpu/vectorised.h"

namespace heddle {
namespace {

using Optional = std::optional<at::Tensor>;
using Results = std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor>>;

constexpr std::int64_t kMostColumns = 512;
constexpr std::int64_t kLeastPerThread = 1 << 14;  // elements

template <class T>
using PerColumn = std::array<T, kMostColumns>;

/// The columns of some whole channels.
struct Strip {
  std::int64_t rows;
  std::int64_t row_stride;
  std::int64_t start;
  std::int64_t columns;
};

/// What each column's output is: `of_first * first + of_second * (second - centre) + offset`.
struct Blend {
  PerColumn<float> of_first;
  PerColumn<float> of_second;
  PerColumn<float> centre;
  PerColumn<float> offset;
};

struct Sums {
  PerColumn<double> plain;
  PerColumn<double> products;
};

/// Sums `first`, and its product with `second - centre`, down each column.
Sums sum(Strip strip, const at::Tensor& first, const at::Tensor& second, const PerColumn<float>& centre) {
  const auto start_of = [&](const at::Tensor& tensor) {
    return static_cast<const std::byte*>(tensor.const_data_ptr()) + (strip.start * tensor.element_size());
  };
  Sums sums = {};
  add_column_sums({strip.rows, strip.row_stride, strip.columns, first.scalar_type() == at::kBFloat16},
                  {start_of(first), start_of(second), centre.data()}, sums.plain.data(), sums.products.data());
  return sums;
}

template <class T>
[[gnu::always_inline]] inline void blend_as(Strip strip, const Blend& by, const T* first, const T* second,
                                            T* __restrict result) {
  for (std::int64_t at = strip.start; at < strip.rows * strip.row_stride; at += strip.row_stride) {
    for (std::int64_t i = 0; i < strip.columns; ++i) {
      store_rounded(result[at + i], (by.of_first[i] * static_cast<float>(first[at + i])) +
                                        (by.of_second[i] * (static_cast<float>(second[at + i]) - by.centre[i])) +
                                        by.offset[i]);
    }
  }
}

HEDDLE_VECTORISED void blend(Strip strip, const Blend& by, const at::Tensor& first, const at::Tensor& second,
                             const at::Tensor& result) {
  if (first.scalar_type() == at::kFloat) {
    blend_as(strip, by, first.const_data_ptr<float>(), second.const_data_ptr<float>(), result.data_ptr<float>());
  } else {
    using T = at::BFloat16;
    blend_as(strip, by, first.const_data_ptr<T>(), second.const_data_ptr<T>(), result.data_ptr<T>());
  }
}

/// The shape of a batch, and its division into strips.
struct Batch {
  explicit Batch(const at::Tensor& input)
      : samples(input.size(0)), channels(input.size(1)), map(input.numel() / samples / channels) {}

  /// Calls `work` with each strip and its first channel.
  void for_each_strip(const auto& work) const {
    in_parallel(channels, 1 + (kLeastPerThread / (samples * map)), [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t channel = first; channel < end; channel += kMostColumns / map)
        work(Strip{samples, channels * map, channel * map, std::min(kMostColumns / map, end - channel) * map}, channel);
    });
  }

  [[nodiscard]] double total(const PerColumn<double>& sums, std::int64_t column) const {
    return std::accumulate(&sums[column], &sums[column] + map, 0.0);
  }
  [[nodiscard]] double mean(const PerColumn<double>& sums, std::int64_t column) const {
    return total(sums, column) / count();
  }
  void spread(PerColumn<float>& values, std::int64_t column, double value) const {
    std::fill_n(&values[column], map, static_cast<float>(value));
  }
  [[nodiscard]] double count() const { return static_cast<double>(samples * map); }
  [[nodiscard]] at::Tensor per_channel() const { return empty_on_cpu({channels}, at::kFloat); }

  std::int64_t samples;
  std::int64_t channels;
  std::int64_t map;
};

bool pays(const Batch& batch, c10::ScalarType dtype) {
  if (batch.map == 1) return batch.samples <= 128;  // LibTorch has a loop across channels too, but it is slow to start
  return batch.map <= (dtype != at::kFloat ? 4 : batch.samples < 8 ? 16 : 64);
}

bool suits(const at::Tensor& input, const Optional& weight, std::initializer_list<const Optional*> other_vectors) {
  if (input.dim() < 2 || input.numel() == 0 || input.size(0) < 2 || !input.is_contiguous() ||
      input.suggest_memory_format() != at::MemoryFormat::Contiguous || !pays(Batch(input), input.scalar_type())) {
    return false;
  }
  const auto fits = [&](const Optional* vector) {
    return !is_given(*vector) || ((*vector)->scalar_type() == at::kFloat && (*vector)->is_contiguous() &&
                                  (*vector)->sizes().equals({input.size(1)}));
  };
  // Beside fp32 weights, the statistics of 16-bit inputs are fp32 too.
  return (input.scalar_type() == at::kFloat || (input.scalar_type() == at::kBFloat16 && is_given(weight))) &&
         fits(&weight) && std::ranges::all_of(other_vectors, fits);
}

float* data_of(const Optional& vector) { return is_given(vector) ? vector->data_ptr<float>() : nullptr; }

Results forward(const at::Tensor& input, const Optional& weight, const Optional& bias, const Optional& running_mean,
                const Optional& running_variance, bool training, double momentum, double epsilon) {
  if (!training || is_given(running_mean) != is_given(running_variance) ||
      !suits(input, weight, {&bias, &running_mean, &running_variance})) {
    return std::nullopt;
  }
  const Batch batch(input);
  const at::Tensor output = empty_on_cpu(input.sizes(), input.scalar_type());
  const at::Tensor means = batch.per_channel();
  const at::Tensor scales = batch.per_channel();
  const auto [gain, shift, mean_so_far, variance_so_far, mean, scale] =
      std::array{data_of(weight),           data_of(bias),  data_of(running_mean),
                 data_of(running_variance), data_of(means), data_of(scales)};
  batch.for_each_strip([&](Strip strip, std::int64_t channel) {
    Blend by = {};
    const Sums sums = sum(strip, input, input, by.centre);
    for (std::int64_t column = 0; column < strip.columns; column += batch.map, ++channel) {
      const Moments moments(batch.total(sums.plain, column), batch.total(sums.products, column), batch.count());
      mean[channel] = static_cast<float>(moments.mean);
      scale[channel] = moments.scale(epsilon);
      batch.spread(by.centre, column, moments.mean);
      batch.spread(by.of_second, column, scale[channel] * (gain != nullptr ? gain[channel] : 1));
      batch.spread(by.offset, column, shift != nullptr ? shift[channel] : 0);
      if (mean_so_far != nullptr) moments.blend_into(mean_so_far[channel], variance_so_far[channel], momentum);
    }
    blend(strip, by, input, input, output);
  });
  return std::tuple(output, means, scales);
}

Results backward(const at::Tensor& any_gradient, const at::Tensor& input, const Optional& weight,
                 const Optional& /*running_mean*/, const Optional& /*running_variance*/, const Optional& means,
                 const Optional& scales, bool training, double /*epsilon*/, std::array<bool, 3> wanted) {
  if (!training || !is_given(means) || !is_given(scales) || !suits(input, weight, {&means, &scales}) ||
      any_gradient.sizes() != input.sizes() || any_gradient.dtype() != input.dtype()) {
    return std::nullopt;
  }
  const Batch batch(input);
  const at::Tensor gradient = any_gradient.contiguous();
  const at::Tensor of_input = wanted[0] ? empty_on_cpu(input.sizes(), input.scalar_type()) : at::Tensor();
  const at::Tensor of_weight = batch.per_channel();
  const at::Tensor of_bias = batch.per_channel();
  const auto [gain, mean, scale, of_gain, of_shift] =
      std::array{data_of(weight), data_of(means), data_of(scales), data_of(of_weight), data_of(of_bias)};
  batch.for_each_strip([&](Strip strip, std::int64_t channel) {
    Blend by = {};
    for (std::int64_t column = 0; column < strip.columns; column += batch.map)
      batch.spread(by.centre, column, mean[channel + (column / batch.map)]);
    const Sums sums = sum(strip, gradient, input, by.centre);
    for (std::int64_t column = 0; column < strip.columns; column += batch.map, ++channel) {
      const double plain = batch.mean(sums.plain, column);
      const double along_output = batch.mean(sums.products, column) * scale[channel];
      const double factor = scale[channel] * (gain != nullptr ? gain[channel] : 1);
      of_gain[channel] = static_cast<float>(along_output * batch.count());
      of_shift[channel] = static_cast<float>(plain * batch.count());
      batch.spread(by.of_first, column, factor);
      batch.spread(by.of_second, column, -factor * along_output * scale[channel]);
      batch.spread(by.offset, column, -factor * plain);
    }
    if (wanted[0]) blend(strip, by, gradient, input, of_input);
  });
  return std::tuple(of_input, wanted[1] ? of_weight : at::Tensor(), wanted[2] ? of_bias : at::Tensor());
}

}  // namespace

void reroute_batch_norm() {
  reroute<aten_ops::native_batch_norm, Tuning::kBatchNorm, &forward>();
  reroute<aten_ops::native_batch_norm_backward, Tuning::kBatchNorm, &backward>();
}

}  // namespace heddle
