#pragma once

#include <heddle/checkpoint.h>
#include <heddle/state.h>

#include <filesystem>
#include <optional>

#include "step/runtime.h"

/// See `Fabric::save`, `load` and `newest_checkpoint`.
namespace heddle {

void save_checkpoint(detail::Runtime& job, const std::filesystem::path& path, const State& state, SaveOptions options,
                     CallSite site);
Mismatches load_checkpoint(detail::Runtime& job, const std::filesystem::path& path, const State& state,
                           LoadOptions options, CallSite site);
std::optional<std::filesystem::path> find_newest_checkpoint(Group& world, const std::filesystem::path& folder,
                                                            CallSite site);

}  // namespace heddle
