#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "checkpoint/format/contents.h"

namespace heddle::checkpoint {

struct ByteRange {
  std::uint64_t start = 0;
  std::uint64_t end = 0;

  [[nodiscard]] std::uint64_t size() const { return end - start; }
};

/// A file, for the parsers that cannot know in advance which of its bytes they need. They read only within `size`.
struct ByteSource {
  std::uint64_t size;
  std::function<std::string(std::uint64_t position, std::size_t bytes)> read;
};

/// The little-endian number at `position`.
template <class Integer>
Integer number_at(std::string_view bytes, std::size_t position = 0) {
  if (position > bytes.size() || bytes.size() - position < sizeof(Integer)) malformed("it is cut short or damaged");
  Integer value = 0;
  bytes.copy(reinterpret_cast<char*>(&value), sizeof(value), position);
  return value;
}

}  // namespace heddle::checkpoint
