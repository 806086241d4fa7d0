#pragma once

#include <functional>
#include <span>

#include "checkpoint/file.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/local_shard.h"

/// Writes the zip archive of Python's `torch.save`.
namespace heddle::checkpoint {

/// `values(i)` gives tensor i, packed, and is called once for each, in order.
void write_torch_file(File& file, std::span<const TensorHeading> tensors,
                      const std::function<at::Tensor(std::size_t)>& values);

}  // namespace heddle::checkpoint
