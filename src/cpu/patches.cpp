#include "cpu/patches.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "compat/parallel.h"
#include "compat/tensor.h"
#include "cpu/transpose.h"
#include "cpu/vectorised.h"

namespace heddle {
namespace {

constexpr std::int64_t kLeastMovedPerThread = 1 << 14;  // elements
constexpr std::int64_t kPadding = Patches::kPadding;

/// For each tap and output position, the pixel that the tap meets there.
std::vector<std::int64_t> pixels_met(const Patches& patches) {
  std::vector<std::int64_t> pixels;
  for (std::int64_t tap = 0; tap < patches.taps(); ++tap) {
    for (std::int64_t position = 0; position < patches.positions(); ++position) {
      const std::int64_t y = patches.pixel_at(0, tap / patches.kernel[1], position / patches.output[1]);
      const std::int64_t x = patches.pixel_at(1, tap % patches.kernel[1], position % patches.output[1]);
      pixels.push_back(y == kPadding || x == kPadding ? kPadding : (y * patches.input[1]) + x);
    }
  }
  return pixels;
}

template <class T>
[[gnu::always_inline]] inline void add_runs_as(const T* runs, const std::vector<std::int64_t>& pixels,
                                               std::int64_t length, float* sums) {
  for (const std::int64_t pixel : pixels) {
    if (pixel != kPadding) {
      for (std::int64_t i = 0; i < length; ++i) sums[(pixel * length) + i] += static_cast<float>(runs[i]);
    }
    runs += length;
  }
}

HEDDLE_VECTORISED void add_runs(const at::Tensor& matrix, std::int64_t start, const std::vector<std::int64_t>& pixels,
                                std::int64_t length, float* sums) {
  if (matrix.scalar_type() == at::kFloat) {
    add_runs_as(matrix.const_data_ptr<float>() + start, pixels, length, sums);
  } else {
    add_runs_as(matrix.const_data_ptr<at::BFloat16>() + start, pixels, length, sums);
  }
}

}  // namespace

at::Tensor transposed(const at::Tensor& tensor, std::int64_t rows, c10::IntArrayRef sizes) {
  constexpr std::int64_t kStrip = 128;
  at::Tensor result = empty_on_cpu(sizes, tensor.scalar_type());
  const std::int64_t columns = tensor.numel() / rows;
  const std::int64_t bytes = tensor.element_size();
  const auto* from = static_cast<const std::byte*>(tensor.const_data_ptr());
  auto* to = static_cast<std::byte*>(result.mutable_data_ptr());
  const std::int64_t across = (columns + kStrip - 1) / kStrip;
  const std::int64_t blocks = across * ((rows + kStrip - 1) / kStrip);
  in_parallel(blocks, 1 + (kLeastMovedPerThread * blocks / tensor.numel()), [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t block = first; block < end; ++block) {
      const std::int64_t row = block / across * kStrip;
      const std::int64_t column = block % across * kStrip;
      transpose(from + (((row * columns) + column) * bytes), columns, to + (((column * rows) + row) * bytes), rows,
                std::min(kStrip, rows - row), std::min(kStrip, columns - column), bytes);
    }
  });
  return result;
}

at::Tensor Patches::gather(const at::Tensor& images) const {
  at::Tensor planes = transposed(images, samples, {channels, input[0] * input[1] * samples});
  if (meets_each_pixel_once()) return planes;
  const std::vector<std::int64_t> pixels = pixels_met(*this);
  at::Tensor matrix =
      empty_on_cpu({channels * kernel[0] * kernel[1], output[0] * output[1] * samples}, images.scalar_type());
  const std::int64_t run = samples * images.element_size();
  const auto* from = static_cast<const std::byte*>(planes.const_data_ptr());
  auto* const runs = static_cast<std::byte*>(matrix.mutable_data_ptr());
  in_parallel(channels, 1 + (kLeastMovedPerThread * channels / matrix.numel()),
              [&](std::int64_t first, std::int64_t end) {
                std::byte* to = runs + (first * std::ssize(pixels) * run);
                for (std::int64_t channel = first; channel < end; ++channel) {
                  for (const std::int64_t pixel : pixels) {
                    if (pixel == kPadding) {
                      std::memset(to, 0, run);
                    } else {
                      std::memcpy(to, from + (((channel * input[0] * input[1]) + pixel) * run), run);
                    }
                    to += run;
                  }
                }
              });
  return matrix;
}

at::Tensor Patches::scatter(const at::Tensor& matrix) const {
  const std::int64_t plane = input[0] * input[1] * samples;
  at::Tensor planes = matrix;
  if (!meets_each_pixel_once()) {
    const std::vector<std::int64_t> pixels = pixels_met(*this);
    planes = empty_on_cpu({channels, plane}, at::kFloat);
    float* const sums = planes.mutable_data_ptr<float>();
    in_parallel(channels, 1 + (kLeastMovedPerThread * channels / matrix.numel()),
                [&](std::int64_t first, std::int64_t end) {
                  for (std::int64_t channel = first; channel < end; ++channel) {
                    std::fill_n(sums + (channel * plane), plane, 0.0F);
                    add_runs(matrix, channel * std::ssize(pixels) * samples, pixels, samples, sums + (channel * plane));
                  }
                });
    planes = planes.to(matrix.scalar_type());
  }
  return transposed(planes, planes.numel() / samples, {samples, channels, input[0], input[1]});
}

}  // namespace heddle
