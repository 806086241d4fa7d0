#pragma once

#include "checkpoint/local_shard.h"
#include "parallel/parameter.h"

namespace heddle {

/// What this rank holds of any tensor, which may be a set-up model's parameter.
checkpoint::LocalShard shard_of(const at::Tensor& tensor);

/// The same for an optimizer's per-element state of `parameter`: shaped like it, or if `sharded`, like its piece.
/// Undefined `values` give a shard without parts.
checkpoint::LocalShard shard_of_state(const Parameter& parameter, const at::Tensor& values, c10::ScalarType dtype,
                                      bool sharded);

/// Must follow a write through `shard_of(tensor)`.
void note_assigned(const at::Tensor& tensor);

}  // namespace heddle
