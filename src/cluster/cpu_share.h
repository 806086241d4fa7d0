#pragma once

#include <optional>
#include <span>
#include <vector>

namespace heddle {

/// A rank's part of its node's CPUs. A launcher may have bound each rank to its own, to a socket's, or to none.
struct CpuShare {
  /// How many it may run on.
  int cpus = 1;
  /// The most ranks that may run on any one of those, itself included.
  int sharers = 1;
  /// Its part of a cgroup's quota, in whole CPUs.
  std::optional<int> quota = {};

  /// `alone` is how many threads the rank would take if it had its CPUs to itself.
  [[nodiscard]] int threads(int alone) const;
  [[nodiscard]] bool has_a_core() const { return sharers <= cpus && quota.value_or(1) > 0; }
};

/// `own` and each of `neighbours`, which include this rank, are CPU numbers in rising order. Those of the node's
/// `local_size` ranks that are not among them may run anywhere.
CpuShare share_of_cpus(std::span<const int> own, std::span<const std::vector<int>> neighbours, int local_size);

}  // namespace heddle
