#pragma once

#include <heddle/optimizer.h>

#include "step/optimized_set.h"
#include "step/runtime.h"

namespace heddle {

/// Clips the gradients in place, and returns their norm before that, over all shards and tensor-parallel ranks.
at::Tensor clip(const OptimizedSet& parameters, const ClipOptions& options, CallSite site);

/// The same, as a call of the program's own.
at::Tensor run_clip(detail::Runtime& job, const OptimizedSet& parameters, const ClipOptions& options, CallSite site);

/// See `Fabric::gradient_norms`.
torch::OrderedDict<std::string, at::Tensor> norms_by_name(const detail::Runtime& job, const torch::nn::Module* model,
                                                          CallSite site);

/// Throws if tensor-parallel ranks have different gradients for the parameters that they all hold whole.
void require_undivided_gradients_agree(const OptimizedSet& parameters);

}  // namespace heddle
