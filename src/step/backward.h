#pragma once

#include <heddle/fabric.h>

#include "step/runtime.h"

namespace heddle {

void require_scalar_loss(const at::Tensor& loss);

/// See `Fabric::backward`.
void run_backward(detail::Runtime& job, const at::Tensor& loss, BackwardOptions options, CallSite site);
/// The same, with gradients from `pass`.
void run_backward(detail::Runtime& job, const at::Tensor& loss, const BackwardPass& pass, BackwardOptions options,
                  CallSite site);

}  // namespace heddle
