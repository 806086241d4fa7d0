#pragma once

#include <ATen/core/Tensor.h>

namespace heddle {

/// One tensor of a message, and this rank's shard of it. Where nothing is sharded, they are the same.
struct Parcel {
  at::Tensor all;
  at::Tensor own;
};

}  // namespace heddle
