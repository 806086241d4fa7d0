#pragma once

#include <cstdint>

#include "cpu/convolution_shape.h"

namespace heddle {

/// Winograd's F(2 x 2, 3 x 3), as Lavin and Gray describe it: 16 multiplications for each tile of four outputs instead
/// of
/// 36. It takes the same memory as `DirectConvolution`.
class WinogradConvolution {
 public:
  /// Whether the kernel is 3 x 3 without strides or gaps, and the transforms cost less than they save.
  static bool pays(const ConvolutionShape& shape, std::int64_t filters);

  WinogradConvolution(const ConvolutionShape& shape, std::int64_t filters) : shape_(shape), filters_(filters) {}

  /// `bias` may be null.
  void forward(const float* input, const float* weight, const float* bias, float* output) const;
  void backward_to_input(const float* of_output, const float* weight, float* of_input) const;
  void backward_to_weight(const float* of_output, const float* input, float* of_weight) const;

 private:
  ConvolutionShape shape_;
  std::int64_t filters_;
};

}  // namespace heddle
