#pragma once

#include <string>
#include <vector>

#include "checkpoint/format/manifest.h"
#include "checkpoint/local_shard.h"

namespace heddle::checkpoint {

/// What one rank writes of a checkpoint.
struct Share {
  struct Tensor {
    std::string key;
    LocalShard shard;
    /// Whether it goes among this rank's own contents, rather than the common ones.
    bool is_own;
    bool was_on_accelerator;
  };

  int rank;
  /// Without the files and tensors.
  Manifest manifest;
  std::vector<Tensor> tensors;

  /// Replaces every view of the program's memory by a copy.
  void detach() {
    for (Tensor& tensor : tensors) {
      for (Part& part : tensor.shard.parts) part.values = packed(part.values, /*copy=*/true);
    }
  }
};

}  // namespace heddle::checkpoint
