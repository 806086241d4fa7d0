#pragma once

#include <string>

namespace heddle {

/// Of ASCII letters only, whatever the program's locale.
inline std::string in_lower_case(std::string text) {
  for (char& character : text) {
    if (character >= 'A' && character <= 'Z') character += 'a' - 'A';
  }
  return text;
}

}  // namespace heddle
