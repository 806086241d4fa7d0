#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "checkpoint/format/record.h"

namespace heddle::checkpoint {

/// Where a zip archive has its records. LibTorch's reader would not tell their CRCs, and has no limits.
class ZipDirectory {
 public:
  /// `source` must outlive it.
  explicit ZipDirectory(const ByteSource& source);

  /// Names leave out the folder of the first record, in which `torch.save` puts them all.
  [[nodiscard]] bool contains(const std::string& name) const { return entries_.contains(name); }
  /// Throws unless the record is there, whole and not compressed.
  [[nodiscard]] Record locate(const std::string& name) const;

 private:
  struct Entry {
    std::uint64_t bytes;
    std::uint64_t header_position;
    std::uint32_t crc;
    bool compressed;
  };

  const ByteSource& source_;
  std::map<std::string, Entry> entries_;
};

}  // namespace heddle::checkpoint
