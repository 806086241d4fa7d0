#pragma once

#include <span>

#include "comm/group.h"

namespace heddle {

/// Overwrites `tensors` with rank 0's, packing small ones into few messages. The ranks must have agreed on them.
/// Autograd does not see the write, so graphs that saved one of them stay usable.
void copy_from_rank_zero(Group& group, std::span<const at::Tensor> tensors);

/// The same by the group's fastest way, packing at most `most_bytes`, for tensors that may lie on other devices on each
/// rank. `before_use` is called with a tensor before it is read or written, in one order on all ranks, and returns
/// whether it has changed its values.
void copy_in_bulk_from_rank_zero(Group& group, std::span<const at::Tensor> tensors, std::size_t most_bytes,
                                 c10::function_ref<bool(const at::Tensor&)> before_use);

}  // namespace heddle
