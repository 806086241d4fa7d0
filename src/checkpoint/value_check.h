#pragma once

#include <c10/core/ScalarType.h>

#include <string_view>

namespace heddle::checkpoint {

/// What a healthy tensor holds. A buffer may be a mask of infinities.
enum class ValueCheck : std::uint8_t { kAnything, kNoNan, kFinite };

/// Uses no LibTorch operator, because a save in the background must leave LibTorch's threads to training.
bool passes_check(std::string_view bytes, c10::ScalarType dtype, ValueCheck value_check);

}  // namespace heddle::checkpoint
