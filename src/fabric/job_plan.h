#pragma once

#include <heddle/options.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cluster/launcher.h"
#include "cluster/rendezvous.h"
#include "comm/comm_context.h"
#include "comm/mesh.h"
#include "config/job_config.h"
#include "cpu/tunings.h"

namespace heddle {

enum class RanksAre : bool { kProcesses, kThreads };

/// What `launch` decides and checks before any rank has met another.
struct JobPlan {
  /// With the environment's overrides, of which there is a notice each.
  Options options;
  std::vector<std::string> overrides;
  RanksAre ranks_are;
  Timeouts timeouts;
  Tunings tunings;
  std::optional<std::filesystem::path> trace;
  Cluster cluster;
  /// Without what depends on the rank.
  CommContext context;
  /// One for each rank of this node, unless a launcher has decided how many there are.
  std::vector<c10::Device> devices;
  int ranks;
  JobConfig config;
  MeshShape shape;
};

JobPlan plan_job(Options options, RanksAre ranks_are);

/// Where the device backend's sockets are, for a rank whose host is reached at `address`.
std::string device_interface_for(const JobPlan& plan, const std::string& address);

}  // namespace heddle
