#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <span>

#include "comm/group.h"
#include "parallel/parameter.h"

namespace heddle {

/// Flags those of `parameters` that are the tables of `model`'s sparse embeddings.
void expect_sparse_gradients(const torch::nn::Module& model, std::span<Parameter> parameters);

/// The ranks' average of `own`, a sparse gradient of `parameter`, which may be undefined on all ranks but one. Only the
/// rows that are present travel. The result is coalesced, and the same on every rank. The ranks must have agreed.
at::Tensor average_sparse_gradient(Group& group, const Parameter& parameter, const at::Tensor& own);

}  // namespace heddle
