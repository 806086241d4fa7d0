#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <span>
#include <string>

#include "cluster/cpu_share.h"
#include "cluster/launcher.h"
#include "cluster/placement.h"
#include "comm/group.h"

/// Which of its node's devices and CPUs a rank takes.
namespace heddle {

/// `devices` are those that the options select. A launcher may show each rank only its own.
c10::Device own_device(std::span<const c10::Device> devices, const Placement& placement, const Cluster& cluster);

/// A notice, if the launcher has started fewer ranks on this node than it has `devices`.
std::optional<std::string> idle_devices_notice(std::span<const c10::Device> devices, const Placement& placement,
                                               const Cluster& cluster);

/// Throws if ranks share a device and use its backend, which would refuse that later. Returns a notice if they share
/// one otherwise, or if there is no telling and they `may_share`. Collective.
std::optional<std::string> check_devices_differ(Group& world, bool may_share);

/// Collective.
CpuShare find_cpu_share(Group& world, const Placement& placement);

/// Sets LibTorch's number of threads, unless OMP_NUM_THREADS has decided: for the process, or for the calling thread if
/// the rank `is_thread`. Returns a notice if that cannot be done.
std::optional<std::string> take_threads(const CpuShare& share, bool is_thread);

}  // namespace heddle
