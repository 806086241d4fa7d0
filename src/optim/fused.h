#pragma once

#include <torch/optim/optimizer.h>

#include <typeinfo>

namespace heddle {

/// Takes a step with one fused kernel for many parameters, on the optimizer's own state, so that it and the stock
/// `step` can follow each other. Returns false, having changed nothing, if some tensor does not suit the kernel.
/// `skip`, if defined, is a float scalar on the device, which at 1 makes the kernels change nothing.
using FusedStep = bool (*)(torch::optim::Optimizer&, const at::Tensor& skip);

bool fused_sgd_step(torch::optim::Optimizer& optimizer, const at::Tensor& skip);
bool fused_adam_step(torch::optim::Optimizer& optimizer, const at::Tensor& skip);
bool fused_adamw_step(torch::optim::Optimizer& optimizer, const at::Tensor& skip);

/// Looks one up in the table of stock optimizers. Null unless `type` is exactly Adam, AdamW or SGD, and `device` has
/// its kernel.
FusedStep fused_step_for(const std::type_info& type, c10::Device device);

}  // namespace heddle
