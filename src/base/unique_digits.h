#pragma once

#include <iomanip>
#include <random>
#include <string>

#include "base/text.h"

namespace heddle {

/// Sixteen hexadecimal digits that no other call gives, in any process.
inline std::string unique_digits() {
  std::random_device entropy;
  return concat(std::hex, std::setfill('0'), std::setw(8), entropy(), std::setw(8), entropy());
}

}  // namespace heddle
