#include "doctor_command.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/ops/full.h>
#include <heddle/fabric.h>
#include <torch/version.h>

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <map>
#include <vector>

#include "base/text.h"
#include "cluster/launcher.h"
#include "comm/group.h"
#include "config/overrides.h"
#include "device/selection.h"
#include "launch/spawn.h"
#include "os/environment.h"
#include "os/platform.h"
#include "os/socket.h"

namespace {

using heddle::concat;

void print(std::string_view topic, const std::string& finding) {
  std::cout << std::left << std::setw(12) << topic << finding << std::endl;
}

std::string describe(const heddle::Cluster& cluster) {
  const std::string origin = cluster.launcher.empty() ? "no launcher" : "started by " + cluster.launcher;
  const std::string id = cluster.job_id.empty() ? "" : ", job " + cluster.job_id;
  if (cluster.is_one_host()) return origin + id + ", one host";
  return concat(origin, id, ", meeting at ", heddle::Endpoint{cluster.address, cluster.port}.text());
}

void print_machine() {
  print("Heddle", HEDDLE_VERSION);
  print("LibTorch", TORCH_VERSION);
  print("Devices", heddle::list_devices());
  print("CPU", concat(heddle::platform::usable_cpus(), " usable, kernels for ", at::get_cpu_capability(), "; ",
                      heddle::join(heddle::platform::vector_features(), " ")));
  print("Backends", heddle::read_variable("HEDDLE_BACKEND") == "gloo"
                        ? "Gloo between all ranks"
                        : "shared memory within a host, Gloo between hosts");
  print("NCCL", heddle::has_device_backend(c10::kCUDA) ? "built in" : "not built in");
  print("Interfaces", heddle::join(heddle::network_interfaces()));
}

void print_nodes(const heddle::Fabric& fabric) {
  const at::Tensor node_of = fabric.all_gather(at::full({}, fabric.node_rank(), at::kLong));
  std::map<std::int64_t, std::vector<int>> ranks_of;
  for (int rank = 0; rank < fabric.world_size(); ++rank) ranks_of[node_of[rank].item<std::int64_t>()].push_back(rank);
  for (const auto& [node, ranks] : ranks_of) {
    const std::string own = concat(heddle::host_name(), ", ", fabric.device().type(),
                                   ", LibTorch " TORCH_VERSION ", threads per rank: ", at::get_num_threads());
    const std::string theirs = fabric.broadcast(own, ranks.front());
    if (fabric.is_global_zero()) print(concat("Node ", node), heddle::name_ranks(ranks) + " on " + theirs);
  }
}

void time_all_reduce(const heddle::Fabric& fabric, std::int64_t floats, const char* size, int repeats) {
  const double ranks = fabric.world_size();
  const at::Tensor own = at::full({floats}, fabric.global_rank() + 1, at::device(fabric.device()).dtype(at::kFloat));
  std::vector<double> seconds;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    fabric.barrier();
    const auto start = std::chrono::steady_clock::now();
    const at::Tensor sum = fabric.all_reduce(own, heddle::Reduce::kSum);
    std::ignore = sum[0].item<float>();  // waits for a device
    seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    if (!sum.isclose(at::full({}, ranks * (ranks + 1) / 2, sum.options())).all().item<bool>()) {
      throw heddle::CommunicationError(concat("[doctor] rank ", fabric.global_rank(), " got a wrong sum."));
    }
  }
  std::ranges::sort(seconds);
  const double median = fabric.all_reduce(seconds[seconds.size() / 2], heddle::Reduce::kMax);
  if (!fabric.is_global_zero()) return;
  print("all_reduce", concat(size, " over ", fabric.world_size(), ranks > 1 ? " ranks: " : " rank: ", std::fixed,
                             std::setprecision(3), median * 1e3, " ms (median of ", repeats, "), sum correct"));
}

}  // namespace

void run_doctor() {
  heddle::Options options;
  heddle::apply_overrides(options);
  const heddle::Cluster cluster = heddle::detect_cluster(options);
  // Before the launch, which may be what fails.
  if (cluster.rank == 0 && cluster.node_rank.value_or(0) == 0 && !heddle::inheritance()) {
    print_machine();
    print("Cluster", describe(cluster));
  }
  const heddle::Fabric fabric = heddle::launch();
  print_nodes(fabric);
  time_all_reduce(fabric, 1, "4 bytes", 101);
  time_all_reduce(fabric, std::int64_t{4} << 20, "16 MiB", 5);
}
