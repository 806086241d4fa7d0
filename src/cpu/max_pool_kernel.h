#pragma once

#include <c10/util/ArrayRef.h>

#include <cstdint>
#include <optional>

#include "cpu/convolution_shape.h"

namespace heddle {

/// From the four sizes of the input and the operator's arguments. Empty unless these are valid windows without gaps.
std::optional<ConvolutionShape> pooling_windows(c10::IntArrayRef input, c10::IntArrayRef kernel,
                                                c10::IntArrayRef stride, c10::IntArrayRef padding,
                                                c10::IntArrayRef dilation);

/// For contiguous maps. The lanes of a vector are different planes.
void max_pool_planes(const ConvolutionShape& shape, const float* from, float* to, std::int64_t* index);
bool suits_planes(const ConvolutionShape& shape);

// All the arrays of these two have their channels last.
void max_pool_pixels(const ConvolutionShape& shape, const float* input, float* output, std::int64_t* places);
void max_pool_pixels_backward(const ConvolutionShape& shape, const float* of_output, const std::int64_t* places,
                              float* of_input);

}  // namespace heddle
