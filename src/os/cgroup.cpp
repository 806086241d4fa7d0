#include "os/cgroup.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>

namespace heddle {
namespace {

std::optional<int> quota_of(const std::filesystem::path& group) {
  std::int64_t quota = 0;  // stays 0 for v2's "max", and is -1 in v1, when there is no limit
  std::int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::max<std::int64_t>(1, quota / period));
}

std::optional<std::size_t> memory_limit_of(const std::filesystem::path& group) {
  std::size_t bytes = 0;  // unreadable for v2's "max", and huge in v1, when there is no limit
  if (std::ifstream(group / "memory.max") >> bytes || std::ifstream(group / "memory.limit_in_bytes") >> bytes)
    return bytes;
  return std::nullopt;
}

template <class Limit>
std::optional<Limit> tightest_limit(const std::filesystem::path& membership, const std::filesystem::path& mount,
                                    const std::string& controller,
                                    std::optional<Limit> (*limit_of)(const std::filesystem::path&)) {
  std::optional<Limit> tightest;
  std::ifstream file(membership);
  for (std::string id, controllers, group;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, group);) {
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    // Up to the root, which is also where a container sees its own group.
    for (auto path = std::filesystem::path(group).relative_path();; path = path.parent_path()) {
      if (const auto quota = limit_of(mount / controllers / path))
        tightest = std::min(*quota, tightest.value_or(*quota));
      if (path.empty()) break;
    }
  }
  return tightest;
}

}  // namespace

std::optional<int> cgroup_cpu_quota(const std::filesystem::path& membership, const std::filesystem::path& mount) {
  return tightest_limit(membership, mount, "cpu", quota_of);
}

std::optional<std::size_t> cgroup_memory_limit(const std::filesystem::path& membership,
                                               const std::filesystem::path& mount) {
  return tightest_limit(membership, mount, "memory", memory_limit_of);
}

}  // namespace heddle
