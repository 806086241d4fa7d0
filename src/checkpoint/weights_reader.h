#pragma once

#include <heddle/checkpoint.h>

#include "checkpoint/format/manifest.h"
#include "checkpoint/source.h"

namespace heddle::checkpoint {

struct OpenedWeights {
  Source source;
  /// A clause for the user, if other weights could have been meant: which were taken, and which not.
  std::string choice = {};
  /// The first names of the entries among the tensors that are not tensors.
  std::vector<std::string> left_out = {};
};

/// False for a folder whose manifest.json is someone else's.
bool is_checkpoint(const fs::path& path);

/// Whether the file is one model's weights and no more. Throws if it cannot be read as weights.
bool holds_only_weights(const fs::path& path);

/// The tensors of a safetensors or `torch.save` file, or of an index or a folder of such files.
OpenedWeights open_weights_file(const fs::path& path, const std::string& entry);
/// One model of a checkpoint, by its own names.
OpenedWeights open_weights_in(const fs::path& folder, const Manifest& manifest, const std::string& entry);

void rename_and_transpose(StoredTensors& tensors, const WeightsOptions& options);

}  // namespace heddle::checkpoint
