#pragma once

#include <heddle/options.h>

#include <string>
#include <vector>

namespace heddle {

/// Applies the HEDDLE_* variables to `options`, and returns a sentence for each one that is set.
std::vector<std::string> apply_overrides(Options& options);

}  // namespace heddle
