#pragma once

#include <heddle/options.h>

#include <optional>
#include <string>
#include <vector>

namespace heddle {

/// Applies the HEDDLE_* variables to `options`, and returns a sentence for each one that is set.
std::vector<std::string> apply_overrides(Options& options);

/// A variable that is 0 or 1. Empty if it is not set.
std::optional<bool> read_switch(const char* variable);

}  // namespace heddle
