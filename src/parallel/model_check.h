#pragma once

#include <torch/nn/module.h>

#include "comm/group.h"
#include "parallel/data_parallel.h"

namespace heddle {

/// Throws a `UsageError` if `model` is already set up, or has parameters that buckets cannot hold.
void require_new_model(DataParallel& models, const torch::nn::Module& model);

/// Throws a `UsageError` on every rank, naming the first difference, unless all have the same names, shapes, dtypes,
/// frozen parameters and ties. Buffers count only `with_buffers`.
void require_same_model(Group& group, const torch::nn::Module& model, bool with_buffers, const Call& call);

/// For ranks that are threads. Throws a `UsageError` on every rank if two have a tensor of `model` in the same memory.
void require_unshared_model(Group& group, const torch::nn::Module& model, const Call& call);

}  // namespace heddle
