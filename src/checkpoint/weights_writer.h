#pragma once

#include <vector>

#include "checkpoint/torch_file.h"

namespace heddle::checkpoint {

/// The order in which `write_weights` needs its tensors.
void sort_for_writing(std::vector<TensorHeading>& tensors);

/// Replaces a file by one in the format that the path's extension names, one tensor at a time.
void write_weights(const fs::path& path, std::span<const TensorHeading> tensors, const TensorValues& values);

}  // namespace heddle::checkpoint
