#include "cluster/cpu_share.h"

#include <algorithm>

namespace heddle {

int CpuShare::threads(int alone) const {
  const int share = std::min(alone, cpus) / sharers;
  return std::max(1, std::min(share, quota.value_or(share)));
}

CpuShare share_of_cpus(std::span<const int> own, std::span<const std::vector<int>> neighbours, int local_size) {
  std::ptrdiff_t most = 1;
  for (const int cpu : own) {
    const auto has_it = [cpu](const std::vector<int>& theirs) { return std::ranges::binary_search(theirs, cpu); };
    most = std::max(most, std::ranges::count_if(neighbours, has_it));
  }
  const std::ptrdiff_t unseen = std::max<std::ptrdiff_t>(0, local_size - std::ssize(neighbours));
  return {.cpus = static_cast<int>(own.size()), .sharers = static_cast<int>(most + unseen)};
}

}  // namespace heddle
