#pragma once

#include <torch/optim/optimizer.h>

#include <functional>

#include "step/optimized_set.h"

namespace heddle {

/// Makes the state that an optimizer has before its first step follow its parameters: to their device and dtype, and
/// under a sharded strategy, to this rank's pieces of them.
void adopt_existing_state(torch::optim::Optimizer& optimizer, const DataParallel& models);

/// What a sharded optimizer updates in a parameter's place, and keeps its state under.
const at::Tensor& piece_of(Parameter& parameter);

/// Calls `work` while the optimizer lists this rank's pieces in place of the parameters. At other times it lists the
/// parameters, so that `zero_grad`, which is not virtual, reaches their gradients.
void with_pieces_listed(torch::optim::Optimizer& optimizer, const std::function<void()>& work);
bool lists_pieces(const torch::optim::Optimizer& optimizer);

/// Calls `update` with the pieces listed and given their gradients, then shares the result.
void step_on_shards(torch::optim::Optimizer& optimizer, const OptimizedSet& parameters,
                    const std::function<void()>& update);

}  // namespace heddle
