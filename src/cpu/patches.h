#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "cpu/convolution_shape.h"

namespace heddle {

struct Patches : ConvolutionShape {
  /// The matrix [channels * taps, output positions * samples] of what each tap of the kernel meets in `images`.
  /// With the samples innermost, every copy is a long run, however small the map.
  [[nodiscard]] at::Tensor gather(const at::Tensor& images) const;
  /// The adjoint: images with the sum of all the entries of `matrix` that `gather` takes from each pixel.
  [[nodiscard]] at::Tensor scatter(const at::Tensor& matrix) const;
};

/// The transpose of a contiguous tensor that is read as a matrix of `rows` rows, in a new one of shape `sizes`.
at::Tensor transposed(const at::Tensor& tensor, std::int64_t rows, c10::IntArrayRef sizes);

}  // namespace heddle
