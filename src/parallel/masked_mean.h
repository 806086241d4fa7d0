#pragma once

#include <ATen/core/Tensor.h>

#include "comm/group.h"

namespace heddle {

/// See `Fabric::masked_mean`. The gradient is right once the ranks of `group` have averaged theirs.
at::Tensor masked_mean(const std::shared_ptr<Group>& group, const at::Tensor& values, const at::Tensor& mask,
                       CallSite site);

}  // namespace heddle
