#pragma once

#include "checkpoint/file.h"
#include "checkpoint/share.h"

namespace heddle::checkpoint {

/// Writes a rank's tensors to a new safetensors file, all the way to the disk, and returns its share of the manifest.
Manifest write_data_file(const fs::path& path, const Share& share, bool allow_non_finite);

}  // namespace heddle::checkpoint
