#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/format/legacy_file.h"
#include "checkpoint/format/weights_choice.h"
#include "checkpoint/format/zip_directory.h"

namespace heddle::checkpoint {

/// A file of Python's `torch.save`, in the zip or the legacy format, or one of LibTorch's `torch::save`.
class TorchArchive {
 public:
  /// Whether a file's first 32 bytes, or more, could be those of such a file.
  static bool starts(std::string_view bytes);

  /// Reads the pickle, and no tensor's values.
  explicit TorchArchive(ByteSource source);

  /// As `choose_weights`.
  [[nodiscard]] ChosenWeights weights(const std::string& entry) const;
  [[nodiscard]] bool holds_only_weights() const { return is_only_weights(dicts_); }

 private:
  ByteSource source_;
  /// Either `legacy_` is set, or both of the others.
  std::optional<LegacyFile> legacy_;
  std::optional<ZipDirectory> zip_;
  std::optional<Pickle> zipped_pickle_;
  StateDicts dicts_;
};

}  // namespace heddle::checkpoint
