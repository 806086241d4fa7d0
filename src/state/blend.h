#pragma once

#include <torch/nn/module.h>

#include "step/runtime.h"

/// See `Fabric::copy_weights` and `blend_weights`. Both gather only what the two models do not divide alike.
namespace heddle {

void copy_model_weights(detail::Runtime& job, const torch::nn::Module* from, const torch::nn::Module* to,
                        CallSite site);
void blend_model_weights(detail::Runtime& job, const torch::nn::Module* from, const torch::nn::Module* to,
                         double fraction, CallSite site);

}  // namespace heddle
