#pragma once

#include <array>
#include <cstdint>

namespace heddle {

/// Where a convolution's kernel falls on its input. Each pair is height, then width.
struct ConvolutionShape {
  using Pair = std::array<std::int64_t, 2>;
  static constexpr std::int64_t kPadding = -1;

  std::int64_t samples;
  std::int64_t channels;
  Pair input;
  Pair kernel;
  Pair stride;
  Pair padding;
  Pair dilation;
  Pair output = {};

  [[nodiscard]] std::int64_t taps() const { return kernel[0] * kernel[1]; }
  [[nodiscard]] std::int64_t pixels() const { return input[0] * input[1]; }
  [[nodiscard]] std::int64_t positions() const { return output[0] * output[1]; }

  /// Sets `output`. False if the other fields are not valid.
  bool find_output() {
    for (const int axis : {0, 1}) {
      const std::int64_t slack = input[axis] + (2 * padding[axis]) - (dilation[axis] * (kernel[axis] - 1)) - 1;
      if (kernel[axis] < 1 || stride[axis] < 1 || dilation[axis] < 1 || padding[axis] < 0 || slack < 0) return false;
      output[axis] = (slack / stride[axis]) + 1;
    }
    return true;
  }

  /// The pixel that a tap meets at an output position, along one axis.
  [[nodiscard]] std::int64_t pixel_at(int axis, std::int64_t tap, std::int64_t position) const {
    const std::int64_t at = (position * stride[axis]) + (tap * dilation[axis]) - padding[axis];
    return at >= 0 && at < input[axis] ? at : kPadding;
  }

  [[nodiscard]] bool meets_each_pixel_once() const {
    constexpr Pair kOnes = {1, 1};
    return kernel == kOnes && stride == kOnes && output == input;
  }
};

}  // namespace heddle
