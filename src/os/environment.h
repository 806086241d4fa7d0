#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace heddle {

/// An environment variable's value. An empty one counts as unset.
std::optional<std::string> read_variable(const char* name);

/// Empty unless all of `text` is a decimal integer.
std::optional<int> parse_integer(std::string_view text);

}  // namespace heddle
