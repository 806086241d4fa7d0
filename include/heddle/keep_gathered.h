#pragma once

#include <ATen/core/Tensor.h>

namespace heddle {

/// Under fsdp, gathers the unit that holds `weight` and keeps it at one address until this forward or backward pass
/// ends. Call it before you take a raw pointer to the weight. For any other tensor it does nothing.
void keep_gathered(const at::Tensor& weight);

}  // namespace heddle
