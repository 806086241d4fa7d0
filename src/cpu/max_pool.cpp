// LibTorch's max-pooling of contiguous maps branches on every value. Here the lanes of a vector are different planes.

#include <ATen/ops/max_pool2d_with_indices_ops.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "compat/parallel.h"
#include "compat/tensor.h"
#include "cpu/convolution_shape.h"
#include "cpu/kernels.h"
#include "cpu/reroute.h"
#include "cpu/scratch.h"
#include "cpu/transpose.h"
#include "cpu/vectorised.h"

namespace heddle {
namespace {

constexpr std::int64_t kPlanes = 16;
constexpr std::int64_t kMostPooledPixels = 1 << 14;  // so many planes then stay in L2

/// All three are [places, planes].
HEDDLE_VECTORISED void pool_planes(const ConvolutionShape& shape, const float* __restrict pixels,
                                   float* __restrict maxima, std::int32_t* __restrict places) {
  for (std::int64_t y = 0; y < shape.output[0]; ++y) {
    for (std::int64_t x = 0; x < shape.output[1]; ++x, maxima += kPlanes, places += kPlanes) {
      const std::int64_t top = (y * shape.stride[0]) - shape.padding[0];
      const std::int64_t left = (x * shape.stride[1]) - shape.padding[1];
      const std::int64_t first_row = std::max<std::int64_t>(top, 0);
      const std::int64_t first_column = std::max<std::int64_t>(left, 0);
      std::fill_n(maxima, kPlanes, -std::numeric_limits<float>::infinity());
      std::fill_n(places, kPlanes, (first_row * shape.input[1]) + first_column);
      for (std::int64_t row = first_row; row < std::min(top + shape.kernel[0], shape.input[0]); ++row) {
        for (std::int64_t column = first_column; column < std::min(left + shape.kernel[1], shape.input[1]); ++column) {
          const auto place = static_cast<std::int32_t>((row * shape.input[1]) + column);
#pragma GCC unroll 1
          for (std::int64_t plane = 0; plane < kPlanes; ++plane) {
            const float value = pixels[(place * kPlanes) + plane];
            const bool wins = value > maxima[plane] || std::isnan(value);
            maxima[plane] = wins ? value : maxima[plane];
            places[plane] = wins ? place : places[plane];
          }
        }
      }
    }
  }
}

/// Empty unless these are valid windows without gaps.
std::optional<ConvolutionShape> windows_of(const at::Tensor& input, c10::IntArrayRef kernel, c10::IntArrayRef stride,
                                           c10::IntArrayRef padding, c10::IntArrayRef dilation) {
  if (stride.empty()) stride = kernel;
  for (const c10::IntArrayRef each : {kernel, stride, padding, dilation}) {
    if (each.size() != 1 && each.size() != 2) return std::nullopt;
  }
  const auto pair = [](c10::IntArrayRef sizes) { return ConvolutionShape::Pair{sizes.front(), sizes.back()}; };
  ConvolutionShape shape{input.size(0), input.size(1), {input.size(2), input.size(3)}, pair(kernel), pair(stride),
                         pair(padding), pair(dilation)};
  const auto is_plain = [&](int axis) {
    return shape.dilation[axis] == 1 && 2 * shape.padding[axis] <= shape.kernel[axis];
  };
  return is_plain(0) && is_plain(1) && shape.find_output() ? std::optional(shape) : std::nullopt;
}

std::optional<std::tuple<at::Tensor, at::Tensor>> max_pool(const at::Tensor& input, c10::IntArrayRef kernel,
                                                           c10::IntArrayRef stride, c10::IntArrayRef padding,
                                                           c10::IntArrayRef dilation, bool rounds_up) {
  if (rounds_up || !is_plain_stack_of_maps(input) || input.scalar_type() != at::kFloat) return std::nullopt;
  const auto shape = windows_of(input, kernel, stride, padding, dilation);
  const std::int64_t planes = input.size(0) * input.size(1);
  if (!shape || planes < kPlanes || shape->pixels() > kMostPooledPixels) return std::nullopt;
  const std::int64_t pixels = shape->pixels();
  const std::int64_t positions = shape->positions();
  const std::array sizes = {shape->samples, shape->channels, shape->output[0], shape->output[1]};
  const at::Tensor output = empty_on_cpu(sizes, at::kFloat);
  const at::Tensor indices = empty_on_cpu(sizes, at::kLong);
  const auto* from = input.const_data_ptr<float>();
  auto* to = output.mutable_data_ptr<float>();
  auto* index = indices.mutable_data_ptr<std::int64_t>();
  constexpr std::int64_t kLeastPooledPerThread = 1 << 14;
  in_parallel((planes + kPlanes - 1) / kPlanes, 1 + (kLeastPooledPerThread / (kPlanes * pixels)),
              [&](std::int64_t first, std::int64_t end) {
                const Scratch<float> values((pixels + positions) * kPlanes);
                const Scratch<std::int32_t> places(2 * positions * kPlanes);
                float* maxima = values.data() + (pixels * kPlanes);
                std::int32_t* by_plane = places.data() + (positions * kPlanes);
                for (std::int64_t plane = first * kPlanes; plane < end * kPlanes; plane += kPlanes) {
                  const std::int64_t count = std::min(kPlanes, planes - plane);
                  transpose(from + (plane * pixels), pixels, values.data(), kPlanes, count, pixels, sizeof(float));
                  pool_planes(*shape, values.data(), maxima, places.data());
                  transpose(maxima, kPlanes, to + (plane * positions), positions, positions, count, sizeof(float));
                  transpose(places.data(), kPlanes, by_plane, positions, positions, count, sizeof(std::int32_t));
                  std::copy_n(by_plane, count * positions, index + (plane * positions));
                }
              });
  return std::tuple(output, indices);
}

}  // namespace

void reroute_max_pool() { reroute<aten_ops::max_pool2d_with_indices, Tuning::kMaxPool, &max_pool>(); }

}  // namespace heddle
