#include "doctor_command.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/ops/full.h>
#include <heddle/fabric.h>
#include <torch/version.h>

#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <map>
#include <vector>

#include "base/text.h"
#include "cluster/launcher.h"
#include "comm/device_backend.h"
#include "config/overrides.h"
#include "device/selection.h"
#include "doctor_checks.h"
#include "launch/spawn.h"
#include "os/environment.h"
#include "os/platform.h"
#include "os/socket.h"
#include "step/runtime.h"

namespace {

using heddle::concat;

void print(std::string_view topic, const std::string& finding) {
  std::cout << std::left << std::setw(16) << topic << finding << std::endl;
}

std::string describe(const heddle::Cluster& cluster) {
  const std::string origin = cluster.launcher.empty() ? "no launcher" : "started by " + cluster.launcher;
  const std::string id = cluster.job_id.empty() ? "" : ", job " + cluster.job_id;
  if (cluster.is_one_host()) return origin + id + ", one host";
  return concat(origin, id, ", meeting at ", heddle::Endpoint{cluster.address, cluster.port}.text());
}

void print_machine() {
  const std::optional<int> quota = heddle::platform::cpu_quota();
  print("Heddle", HEDDLE_VERSION);
  print("LibTorch", TORCH_VERSION);
  print("Devices", heddle::list_devices());
  print("CPU", concat(heddle::platform::allowed_cpus().size(), " usable",
                      quota ? concat(" with a quota of ", *quota) : "", ", kernels for ", at::get_cpu_capability(),
                      "; ", heddle::join(heddle::platform::vector_features(), " ")));
  print("Backends", heddle::read_variable("HEDDLE_BACKEND") == "gloo"
                        ? "Gloo between all ranks"
                        : "shared memory within a host, Gloo between hosts");
  print("NCCL", heddle::device_backend_of(c10::kCUDA) ? "built in" : "not built in");
  print("Interfaces", heddle::join(heddle::network_interfaces()));
}

void print_nodes(const heddle::Fabric& fabric) {
  const at::Tensor node_of = fabric.all_gather(at::full({}, fabric.node_rank(), at::kLong));
  const heddle::JobBoard* board = heddle::detail::Runtime::of(fabric).mesh.world->context().board.get();
  std::map<std::int64_t, std::vector<int>> ranks_of;
  for (int rank = 0; rank < fabric.world_size(); ++rank) ranks_of[node_of[rank].item<std::int64_t>()].push_back(rank);
  for (const auto& [node, ranks] : ranks_of) {
    const std::string own = concat(heddle::host_name(), ", ", fabric.device().type(),
                                   ", LibTorch " TORCH_VERSION ", threads per rank: ", at::get_num_threads(),
                                   board == nullptr || board->has_a_core ? "" : ", ranks share cores");
    const std::string theirs = fabric.broadcast(own, ranks.front());
    if (fabric.is_global_zero()) print(concat("Node ", node), heddle::name_ranks(ranks) + " on " + theirs);
  }
}

/// The self-test chooses some options itself, and the variables would override those.
heddle::Options take_options_from_variables() {
  heddle::Options options;
  for (const std::string& applied : heddle::apply_overrides(options))
    unsetenv(applied.substr(0, applied.find('=')).c_str());
  return options;
}

heddle::Options for_self_test(heddle::Options options, const char* strategy) {
  options.strategy = std::string(strategy);
  options.precision = "32-true";
  options.tf32 = false;
  options.gradient_compression = "none";
  options.tensor_parallel = 1;
  options.deepspeed_config = heddle::Options().deepspeed_config;
  return options;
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
  const Report report = [speaks = fabric.is_global_zero()](std::string_view topic, const std::string& finding) {
    if (speaks) print(topic, finding);
  };
  print_nodes(fabric);
  const heddle::CommContext& context = heddle::detail::Runtime::of(fabric).mesh.world->context();
  if (context.device_watch) report("Between devices", heddle::describe_device_backend(context));
  time_collectives(fabric, report);
  options = take_options_from_variables();
  for (const char* strategy : {"ddp", "fsdp"}) {
    heddle::Fabric job = heddle::launch(for_self_test(options, strategy));
    test_training(job, strategy, report);
  }
}
