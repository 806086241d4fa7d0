#pragma once

#include <functional>
#include <vector>

#include "checkpoint/file.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/local_shard.h"

namespace heddle::checkpoint {

/// The order in which `write_weights` needs its tensors.
void sort_for_writing(std::vector<TensorHeading>& tensors);

/// Writes a file in the format that the path's extension names, one tensor at a time, and then renames it into place.
/// A link stays, and the file that it leads to is replaced. The new file has the permissions of the old.
void write_weights(const fs::path& path, std::span<const TensorHeading> tensors,
                   const std::function<at::Tensor(std::size_t)>& values);

}  // namespace heddle::checkpoint
