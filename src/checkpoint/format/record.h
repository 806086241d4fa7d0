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

std::uint32_t extend_crc(std::uint32_t crc, std::string_view bytes);
/// That of two runs of bytes, one after the other.
std::uint32_t joined_crc(std::uint32_t first, std::uint32_t second, std::uint64_t second_bytes);

/// Throws `Damaged` if the record has another.
void require_crc(const Record& record, std::uint32_t crc);
/// Reads the whole record, and throws `Damaged` if it does not match its CRC.
void require_intact(const ByteSource& source, const Record& record);

}  // namespace heddle::checkpoint
