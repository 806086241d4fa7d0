#include "fabric/job_plan.h"

#include <algorithm>

#include "base/text.h"
#include "comm/device_backend.h"
#include "comm/nccl/settings.h"
#include "config/overrides.h"
#include "config/precision_policy.h"
#include "device/selection.h"
#include "logging/profile.h"
#include "os/environment.h"
#include "os/socket.h"

namespace heddle {
namespace {

Timeouts timeouts_of(const Options& options) {
  using std::chrono::seconds;
  if (options.timeout <= seconds(0)) throw UsageError("[launch] The timeout must be at least 1 second.");
  if (options.watchdog < seconds(0))
    throw UsageError("[launch] The watchdog's limit cannot be negative. 0 means none.");
  // "No limit" is often written as seconds::max(), which would overflow in finer units.
  constexpr seconds kLongest = std::chrono::days(24);
  return {std::min(options.timeout, kLongest), std::min(options.watchdog, kLongest)};
}

int data_ranks_of(const Options& options, int ranks) {
  if (options.tensor_parallel < 1 || ranks % options.tensor_parallel != 0) {
    throw UsageError(
        concat("[launch] tensor_parallel = ", options.tensor_parallel, " must divide the ", ranks, " ranks."));
  }
  return ranks / options.tensor_parallel;
}

int shard_size_of(const Options& options, const Sharding& sharding, int data_ranks) {
  const int size = options.shard_size.value_or(data_ranks);
  if (size < 1 || data_ranks % size != 0) {
    throw UsageError(concat("[launch] shard_size = ", size, " must divide the ", data_ranks, " data ranks."));
  }
  return sharding.shards_optimizer() ? size : 1;
}

HostBackend chosen_host_backend() {
  static constexpr auto kSpellings = std::to_array<detail::Spelling>({{"auto", "shm"}, {"shm"}, {"gloo"}});
  const auto name =
      detail::parse_choice("HEDDLE_BACKEND", kSpellings, read_variable("HEDDLE_BACKEND").value_or("auto"));
  return name == "gloo" ? HostBackend::kGloo : HostBackend::kSharedMemory;
}

std::string chosen_interface(const Options& options, const Cluster& cluster) {
  std::string name = options.network_interface;
  if (name.empty() && !cluster.is_one_host()) name = read_variable("GLOO_SOCKET_IFNAME").value_or("");
  name = name.substr(0, name.find(','));
  if (name.empty()) return name;
  if (const auto known = network_interfaces(); std::ranges::find(known, name) == known.end()) {
    throw UsageError(concat("[launch] ", host_name(), " has no network interface \"", name,
                            "\" that is up. It has: ", join(known), "."));
  }
  return name;
}

std::optional<c10::ScalarType> dtype_of(GradientCompression compression) {
  if (compression == "none") return std::nullopt;
  return compression == "bf16" ? at::kBFloat16 : at::kHalf;
}

/// Under a launcher a count only confirms the number of processes, each of which may see just its own device.
Devices devices_to_select(const Options& options, const Cluster& cluster) {
  const bool is_count = options.devices.count() && options.devices.ids().empty();
  return is_count && !cluster.launcher.empty() ? Devices("auto") : options.devices;
}

Cluster cluster_of_threads(const Options& options) {
  require_one_process(options);
  return {.node_rank = 0, .num_nodes = 1};
}

/// Ranks that shared an accelerator would also share its random stream.
void require_a_device_for_each_thread(const Options& options, c10::Device device) {
  if (device.is_cpu() || options.ranks_per_device == 1) return;
  throw UsageError(concat("[launch] ranks_per_device = ", options.ranks_per_device,
                          ", but ranks that are threads need a ", device.type(),
                          " device each. To share one, write auto fabric = heddle::launch(options)."));
}

}  // namespace

JobPlan plan_job(Options options, RanksAre ranks_are) {
  std::vector<std::string> overrides = apply_overrides(options);
  const Timeouts timeouts = timeouts_of(options);
  const Tunings tunings = options.tune ? Tunings::suited_to_this_host() : Tunings();
  std::optional<std::filesystem::path> trace = requested_trace();
  Cluster cluster = ranks_are == RanksAre::kThreads ? cluster_of_threads(options) : detect_cluster(options);
  CommContext context{.host_backend = chosen_host_backend(),
                      .timeout = timeouts.timeout,
                      .network_interface = chosen_interface(options, cluster),
                      .gradient_dtype = dtype_of(options.gradient_compression)};
  std::vector<c10::Device> devices =
      select_devices(options.accelerator, devices_to_select(options, cluster), options.ranks_per_device);
  if (ranks_are == RanksAre::kThreads) require_a_device_for_each_thread(options, devices[0]);
  const int local_size = static_cast<int>(devices.size());
  const int ranks = cluster.launcher.empty() ? cluster.num_nodes.value_or(1) * local_size : cluster.world_size;

  const int data_ranks = data_ranks_of(options, ranks);
  JobConfig config = resolve_config(options, data_ranks);
  require_precision_fits(config.precision, devices[0].type());
  const MeshShape shape{options.tensor_parallel, shard_size_of(options, config.sharding, data_ranks),
                        options.sync_batch_norm, config.sharding.shards_parameters()};

  if (ranks_are == RanksAre::kProcesses && cluster.launcher.empty() && !options.num_nodes &&
      read_variable("SLURM_NNODES").value_or("1") != "1" && !read_variable("SLURM_STEP_ID")) {
    config.notices.emplace_back(
        "This job runs on one node of a larger Slurm allocation. To use all, start it with srun.");
  }
  // NCCL refuses two ranks on one GPU.
  const bool wants_device_backend = options.ranks_per_device == 1 && context.host_backend != HostBackend::kGloo;
  context.uses_device_backend = wants_device_backend && device_backend_of(devices[0].type());
  if (devices[0].is_cuda() && wants_device_backend && !context.uses_device_backend && ranks > 1) {
    config.notices.emplace_back(
        "Heddle was built without NCCL's headers, so tensors travel between GPUs through host memory.");
  }
  return {.options = std::move(options),
          .overrides = std::move(overrides),
          .ranks_are = ranks_are,
          .timeouts = timeouts,
          .tunings = tunings,
          .trace = std::move(trace),
          .cluster = std::move(cluster),
          .context = std::move(context),
          .devices = std::move(devices),
          .ranks = ranks,
          .config = std::move(config),
          .shape = shape};
}

std::string device_interface_for(const JobPlan& plan, const std::string& address) {
  const std::string& named = plan.context.network_interface;
  return choose_nccl_interface(!plan.options.network_interface.empty(),
                               named.empty() ? interface_with(address) : named);
}

}  // namespace heddle
