#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace heddle {

/// Dtype and shape, as in "Float[2, 3]". Cheap enough for every collective.
inline std::string describe(const at::Tensor& tensor) {
  std::string text = c10::toString(tensor.scalar_type());
  text += '[';
  for (const std::int64_t size : tensor.sizes()) {
    if (text.back() != '[') text += ", ";
    text += std::to_string(size);
  }
  return text += ']';
}

}  // namespace heddle
