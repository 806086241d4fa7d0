#pragma once

#include <functional>
#include <map>
#include <span>

#include "checkpoint/file.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/local_shard.h"

/// The zip archive of Python's `torch.save`.
namespace heddle::checkpoint {

/// As `parse_state_dicts`, with positions in `file`.
std::map<std::string, StoredTensors> read_torch_file(const File& file);

/// `values(i)` gives tensor i, packed, and is called once for each, in order.
void write_torch_file(File& file, std::span<const TensorHeading> tensors,
                      const std::function<at::Tensor(std::size_t)>& values);

}  // namespace heddle::checkpoint
