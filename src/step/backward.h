#pragma once

#include <heddle/fabric.h>

#include "step/runtime.h"

namespace heddle {

/// See `Fabric::backward`.
void run_backward(detail::Runtime& job, const at::Tensor& loss, BackwardOptions options, CallSite site);

}  // namespace heddle
