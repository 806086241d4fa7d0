#include "cpu/max_pool_kernel.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "compat/parallel.h"
#include "cpu/product_block.h"
#include "cpu/scratch.h"
#include "cpu/transpose.h"
#include "cpu/vectorised.h"

namespace heddle {
namespace {

constexpr std::int64_t kPlanes = 16;
constexpr std::int64_t kLeastPooledPerThread = 1 << 14;

/// Of one window, in `count` planes. The pixels of a plane are `stride` apart.
template <class Place>
[[gnu::always_inline]] inline void pool_window(const ConvolutionShape& shape, std::int64_t y, std::int64_t x,
                                               const float* __restrict pixels, std::int64_t stride, std::int64_t count,
                                               float* __restrict maxima, Place* __restrict places) {
  const std::int64_t top = (y * shape.stride[0]) - shape.padding[0];
  const std::int64_t left = (x * shape.stride[1]) - shape.padding[1];
  const std::int64_t first_row = std::max<std::int64_t>(top, 0);
  const std::int64_t first_column = std::max<std::int64_t>(left, 0);
  // NOLINTBEGIN(*-member-init)
  std::array<float, kPlanes> best;
  std::array<std::int32_t, kPlanes> where;
  // NOLINTEND(*-member-init)
  best.fill(-std::numeric_limits<float>::infinity());
  where.fill(static_cast<std::int32_t>((first_row * shape.input[1]) + first_column));
  for (std::int64_t row = first_row; row < std::min(top + shape.kernel[0], shape.input[0]); ++row) {
    for (std::int64_t column = first_column; column < std::min(left + shape.kernel[1], shape.input[1]); ++column) {
      const auto place = static_cast<std::int32_t>((row * shape.input[1]) + column);
#pragma GCC unroll 1
      for (std::int64_t plane = 0; plane < count; ++plane) {
        const float value = pixels[(place * stride) + plane];
        const bool wins = value > best[plane] || std::isnan(value);
        best[plane] = wins ? value : best[plane];
        where[plane] = wins ? place : where[plane];
      }
    }
  }
#pragma GCC unroll 1
  for (std::int64_t plane = 0; plane < count; ++plane) {
    maxima[plane] = best[plane];
    places[plane] = where[plane];
  }
}

/// All three are [places, planes].
HEDDLE_VECTORISED void pool_planes(const ConvolutionShape shape, const float* pixels, float* maxima,
                                   std::int32_t* places) {
  for (std::int64_t y = 0; y < shape.output[0]; ++y) {
    for (std::int64_t x = 0; x < shape.output[1]; ++x, maxima += kPlanes, places += kPlanes)
      pool_window(shape, y, x, pixels, kPlanes, kPlanes, maxima, places);
  }
}

/// All three are [places, channels].
HEDDLE_VECTORISED void pool_pixels(const ConvolutionShape shape, const float* pixels, float* maxima,
                                   std::int64_t* places) {
  const std::int64_t channels = shape.channels;
  for (std::int64_t y = 0; y < shape.output[0]; ++y) {
    for (std::int64_t x = 0; x < shape.output[1]; ++x, maxima += channels, places += channels) {
      std::int64_t i = 0;
      for (; i + kPlanes <= channels; i += kPlanes)
        pool_window(shape, y, x, pixels + i, channels, kPlanes, maxima + i, places + i);
      if (i < channels) pool_window(shape, y, x, pixels + i, channels, channels - i, maxima + i, places + i);
    }
  }
}

/// Each pixel gathers from the windows that it is in, so that it is written once.
HEDDLE_VECTORISED void unpool_pixels(const ConvolutionShape shape, const float* __restrict of_maxima,
                                     const std::int64_t* __restrict places, float* __restrict pixel) {
  const auto windows_around = [&](int axis, std::int64_t at) {
    const std::int64_t padded = at + shape.padding[axis];
    return std::pair(padded < shape.kernel[axis] ? 0 : ((padded - shape.kernel[axis]) / shape.stride[axis]) + 1,
                     std::min((padded / shape.stride[axis]) + 1, shape.output[axis]));
  };
  std::vector<std::pair<std::int64_t, std::int64_t>> across(shape.input[1]);
  for (std::int64_t column = 0; column < shape.input[1]; ++column) across[column] = windows_around(1, column);
  const std::int64_t channels = shape.channels;
  std::int32_t place = 0;
  for (std::int64_t row = 0; row < shape.input[0]; ++row) {
    const auto [top, bottom] = windows_around(0, row);
    for (const auto& [left, right] : across) {
      if (top >= bottom || left >= right) std::fill_n(pixel, channels, 0.0F);
      for (std::int64_t y = top; y < bottom; ++y) {
        for (std::int64_t x = left; x < right; ++x) {
          const std::int64_t window = ((y * shape.output[1]) + x) * channels;
          const bool is_first = y == top && x == left;
          for (std::int64_t i = 0; i < channels; ++i) {
            const float gradient = of_maxima[window + i];
            pixel[i] =
                (is_first ? 0 : pixel[i]) + (static_cast<std::int32_t>(places[window + i]) == place ? gradient : 0);
          }
        }
      }
      pixel += channels;
      ++place;
    }
  }
}

void for_each_sample(const ConvolutionShape& shape, c10::function_ref<void(std::int64_t)> work) {
  const std::int64_t least = divide_up(kLeastPooledPerThread, shape.pixels() * shape.channels);
  in_pieces(shape.samples, threads_for(shape.samples, least), 4 * least, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t sample = first; sample < end; ++sample) work(sample);
  });
}

}  // namespace

std::optional<ConvolutionShape> pooling_windows(c10::IntArrayRef input, c10::IntArrayRef kernel,
                                                c10::IntArrayRef stride, c10::IntArrayRef padding,
                                                c10::IntArrayRef dilation) {
  if (stride.empty()) stride = kernel;
  for (const c10::IntArrayRef each : {kernel, stride, padding, dilation}) {
    if (each.size() != 1 && each.size() != 2) return std::nullopt;
  }
  const auto pair = [](c10::IntArrayRef sizes) { return ConvolutionShape::Pair{sizes.front(), sizes.back()}; };
  ConvolutionShape shape{input[0],     input[1],      {input[2], input[3]}, pair(kernel),
                         pair(stride), pair(padding), pair(dilation)};
  const auto is_plain = [&](int axis) {
    return shape.dilation[axis] == 1 && 2 * shape.padding[axis] <= shape.kernel[axis];
  };
  return is_plain(0) && is_plain(1) && shape.find_output() ? std::optional(shape) : std::nullopt;
}

bool suits_planes(const ConvolutionShape& shape) {
  constexpr std::int64_t kMostPixels = 1 << 14;  // so many planes then stay in L2
  return shape.samples * shape.channels >= kPlanes && shape.pixels() <= kMostPixels;
}

void max_pool_planes(const ConvolutionShape& shape, const float* from, float* to, std::int64_t* index) {
  const std::int64_t planes = shape.samples * shape.channels;
  const std::int64_t pixels = shape.pixels();
  const std::int64_t positions = shape.positions();
  in_parallel((planes + kPlanes - 1) / kPlanes, 1 + (kLeastPooledPerThread / (kPlanes * pixels)),
              [&](std::int64_t first, std::int64_t end) {
                const Scratch<float> values((pixels + positions) * kPlanes);
                const Scratch<std::int32_t> places(2 * positions * kPlanes);
                float* maxima = values.data() + (pixels * kPlanes);
                std::int32_t* by_plane = places.data() + (positions * kPlanes);
                for (std::int64_t plane = first * kPlanes; plane < end * kPlanes; plane += kPlanes) {
                  const std::int64_t count = std::min(kPlanes, planes - plane);
                  transpose(from + (plane * pixels), pixels, values.data(), kPlanes, count, pixels, sizeof(float));
                  pool_planes(shape, values.data(), maxima, places.data());
                  transpose(maxima, kPlanes, to + (plane * positions), positions, positions, count, sizeof(float));
                  transpose(places.data(), kPlanes, by_plane, positions, positions, count, sizeof(std::int32_t));
                  std::copy_n(by_plane, count * positions, index + (plane * positions));
                }
              });
}

void max_pool_pixels(const ConvolutionShape& shape, const float* input, float* output, std::int64_t* places) {
  const std::int64_t pooled = shape.positions() * shape.channels;
  for_each_sample(shape, [&](std::int64_t sample) {
    pool_pixels(shape, input + (sample * shape.pixels() * shape.channels), output + (sample * pooled),
                places + (sample * pooled));
  });
}

void max_pool_pixels_backward(const ConvolutionShape& shape, const float* of_output, const std::int64_t* places,
                              float* of_input) {
  const std::int64_t pooled = shape.positions() * shape.channels;
  for_each_sample(shape, [&](std::int64_t sample) {
    unpool_pixels(shape, of_output + (sample * pooled), places + (sample * pooled),
                  of_input + (sample * shape.pixels() * shape.channels));
  });
}

}  // namespace heddle
