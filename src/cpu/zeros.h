#pragma once

#include <bit>
#include <cstdint>

namespace heddle {

/// Whether no bit is set, so not even -0. It is inlined, to get its caller's vectors.
[[gnu::always_inline]] inline bool is_all_zeros(const float* values, std::int64_t count) {
  std::uint32_t bits = 0;
  for (std::int64_t i = 0; i < count; ++i) bits |= std::bit_cast<std::uint32_t>(values[i]);
  return bits == 0;
}

/// Writes only where something else is stored. For memory that is mostly zeros, such as the block that had an
/// embedding's last gradient, that saves writing it all back.
void clear_floats(float* values, std::int64_t count);

}  // namespace heddle
