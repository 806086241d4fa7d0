#include "os/cgroup.h"

#include <gtest/gtest.h>

#include <fstream>
#include <map>

#include "support/scratch_folder.h"

namespace heddle::testing {
namespace {

std::optional<int> quota_with(const std::map<std::string, std::string>& files) {
  const ScratchFolder folder;
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((folder.path() / name).parent_path());
    std::ofstream(folder.path() / name) << text << '\n';
  }
  return cgroup_cpu_quota(folder.path() / "membership", folder.path());
}

TEST(UnitCgroup, FindsTheTightestQuotaInEitherVersion) {
  EXPECT_EQ(quota_with({{"membership", "0::/a/b"}, {"a/b/cpu.max", "800000 100000"}, {"a/cpu.max", "350000 100000"}}),
            3);
  EXPECT_EQ(quota_with({{"membership", "0::/elsewhere"}, {"cpu.max", "50000 100000"}}), 1);
  EXPECT_EQ(quota_with({{"membership", "5:cpuset:/job\n4:cpu,cpuacct:/job"},
                        {"cpu,cpuacct/job/cpu.cfs_quota_us", "400000"},
                        {"cpu,cpuacct/job/cpu.cfs_period_us", "100000"}}),
            4);
}

TEST(UnitCgroup, FindsNoneWhereThereIsNoLimit) {
  EXPECT_EQ(quota_with({}), std::nullopt);
  EXPECT_EQ(quota_with({{"membership", "0::/"}, {"cpu.max", "max 100000"}}), std::nullopt);
  EXPECT_EQ(
      quota_with({{"membership", "1:cpu:/"}, {"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}}),
      std::nullopt);
}

TEST(UnitCgroup, FindsTheTightestMemoryLimit) {
  const ScratchFolder mount;
  std::filesystem::create_directories(mount.path() / "job/step");
  std::ofstream(mount.path() / "membership") << "0::/job/step\n";
  std::ofstream(mount.path() / "job/step/memory.max") << "max\n";
  EXPECT_FALSE(cgroup_memory_limit(mount.path() / "membership", mount.path()));
  std::ofstream(mount.path() / "job/memory.max") << "8589934592\n";
  EXPECT_EQ(cgroup_memory_limit(mount.path() / "membership", mount.path()), std::size_t{8} << 30);
}

}  // namespace
}  // namespace heddle::testing
