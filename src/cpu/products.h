#pragma once

#include <ATen/core/Tensor.h>

namespace heddle {

/// The products of fp32 matrices, of any strides, that share their leading dimensions. None may be empty.
at::Tensor multiply_floats(const at::Tensor& left, const at::Tensor& right);

}  // namespace heddle
