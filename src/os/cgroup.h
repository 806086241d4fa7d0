#pragma once

#include <filesystem>
#include <optional>

namespace heddle {

/// The tightest CPU quota, in whole CPUs, on the cgroups (v1 or v2) that `membership` lists and on their ancestors.
std::optional<int> cgroup_cpu_quota(const std::filesystem::path& membership, const std::filesystem::path& mount);

/// The same for memory, in bytes.
std::optional<std::size_t> cgroup_memory_limit(const std::filesystem::path& membership,
                                               const std::filesystem::path& mount);

}  // namespace heddle
