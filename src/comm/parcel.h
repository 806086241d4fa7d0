#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace heddle {

/// One flat tensor of a message, and this rank's shard of it. Where nothing is sharded, they are the same.
struct Parcel {
  at::Tensor all;
  at::Tensor own;
};

/// Lays flat tensors side by side, each cut into `rows` equal parts. With a row for each rank, a rank's shard of the
/// result is its shards of them all. One tensor is not copied.
at::Tensor joined(std::span<const at::Tensor> tensors, int rows);
/// Memory for that, on `device`.
at::Tensor space_for_joined(std::span<const at::Tensor> tensors, c10::Device device);
/// Copies it back.
void split(const at::Tensor& joined, std::span<const at::Tensor> tensors, int rows);

}  // namespace heddle
