#pragma once

#include <heddle/detail/leaves.h>

#include <span>

#include "comm/group.h"

/// Collectives on users' values, of any dtype and layout. Each replaces a leaf, and never writes to a caller's tensor.
namespace heddle {

void all_reduce(Group& group, detail::Leaves& leaves, Reduce op, CallSite site);
void broadcast(Group& group, detail::Leaves& leaves, int source, CallSite site);
at::Tensor all_gather(Group& group, const at::Tensor& tensor, CallSite site);

/// "3 tensors of 96 bytes", for ranks to agree on.
std::string total_size_of(std::span<const at::Tensor> tensors);

}  // namespace heddle
