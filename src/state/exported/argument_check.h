#pragma once

#include <filesystem>
#include <vector>

#include "checkpoint/format/pt2/input_rules.h"
#include "state/exported/trees.h"

namespace heddle::exported {

/// Throws a `UsageError` that names the leaf whose type, value or shape the export at `path` does not allow.
void check_arguments(const std::vector<const Tree*>& leaves, const pt2::Program& program, const pt2::InputRules& rules,
                     const std::filesystem::path& path);

}  // namespace heddle::exported
