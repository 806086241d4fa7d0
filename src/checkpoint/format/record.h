#pragma once

#include <cstdint>

#include "checkpoint/format/byte_source.h"

namespace heddle::checkpoint {

/// Some bytes of a `torch.save` file: its pickle, or a storage.
struct Record {
  ByteRange range = {};
  /// Their CRC-32, or 0 if the file has none: the legacy format, or after `set_crc32_options(False)`.
  std::uint32_t crc = 0;
};

/// Reads the whole record, and throws `Damaged` if it does not match its CRC.
void require_intact(const ByteSource& source, const Record& record);

}  // namespace heddle::checkpoint
