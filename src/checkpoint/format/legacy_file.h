#pragma once

#include <map>
#include <string>
#include <string_view>

#include "checkpoint/format/pickle.h"

namespace heddle::checkpoint {

/// `torch.save`'s format before PyTorch 1.6: three pickles of preamble, the object's pickle, a pickled list of the
/// storages' keys, and then each storage as a count and its elements. All numbers are little-endian.
class LegacyFile {
 public:
  /// Whether a file's first 32 bytes, or more, are this format's.
  static bool starts(std::string_view bytes);

  explicit LegacyFile(const ByteSource& source);

  [[nodiscard]] const Pickle& pickle() const { return pickle_; }
  /// Throws if there is no such storage.
  [[nodiscard]] ByteRange locate(const std::string& key) const;

 private:
  Pickle pickle_;
  std::map<std::string, ByteRange> storages_;
};

}  // namespace heddle::checkpoint
