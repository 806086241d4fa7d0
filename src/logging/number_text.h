#pragma once

#include <array>
#include <charconv>
#include <cmath>
#include <string>

namespace heddle {

/// The shortest text that reads back as `number`.
inline std::string shortest_text(double number) {
  if (std::isnan(number)) return "nan";
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
}

}  // namespace heddle
