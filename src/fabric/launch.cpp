#include <ATen/ops/from_blob.h>
#include <heddle/fabric.h>

#include <algorithm>

#include "base/text.h"
#include "base/unique_digits.h"
#include "cluster/launcher.h"
#include "comm/device_backend.h"
#include "comm/device_watch.h"
#include "comm/nccl/settings.h"
#include "comm/torchrun_store.h"
#include "comm/value_collectives.h"
#include "compat/generators.h"
#include "config/overrides.h"
#include "config/precision_policy.h"
#include "cpu/allocator.h"
#include "cpu/tunings.h"
#include "device/selection.h"
#include "fabric/node_share.h"
#include "launch/job.h"
#include "launch/stop_signals.h"
#include "os/environment.h"
#include "os/owning_process.h"
#include "os/socket.h"
#include "os/standard_streams.h"
#include "step/runtime.h"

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

/// Tensor-parallel ranks compute one result together, so their dropout masks must be the same.
void share_seed(Group& group, c10::Device device) {
  if (group.size() == 1) return;
  detail::Leaves leaves{{default_cpu_generator().current_seed()}, {}};
  broadcast(group, leaves, 0, {});
  seed_generators(device, std::get<std::uint64_t>(leaves.values[0]));
}

/// Hosts may differ, and replicas must round alike.
Tunings common_to_all(Group& world, Tunings own) {
  std::uint32_t bits = own.bits();
  std::vector<std::uint32_t> all(world.size());
  world.agree({"launch, choosing kernels"});
  world.all_gather(at::from_blob(all.data(), {world.size()}, at::kInt), at::from_blob(&bits, {1}, at::kInt));
  for (const std::uint32_t each : all) bits &= each;
  return Tunings(bits);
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

/// What only the rendezvous could tell.
void require_same_counts_as_met(Cluster cluster, const Membership& member, const Options& options) {
  cluster.local_size = member.placement.local_size;
  if (!cluster.num_nodes && member.board != nullptr) cluster.num_nodes = member.board->hosts();
  require_same_counts(cluster, options);
}

/// Under a launcher a count only confirms the number of processes, each of which may see just its own device.
Devices devices_to_select(const Options& options, const Cluster& cluster) {
  const bool is_count = options.devices.count() && options.devices.ids().empty();
  return is_count && !cluster.launcher.empty() ? Devices("auto") : options.devices;
}

}  // namespace

Fabric launch(Options options) {
  reserve_standard_streams();
  const std::vector<std::string> overrides = apply_overrides(options);
  const Timeouts timeouts = timeouts_of(options);
  const Tunings tunings = options.tune ? Tunings::suited_to_this_host() : Tunings();
  const std::optional<std::filesystem::path> trace = requested_trace();
  const Cluster cluster = detect_cluster(options);
  CommContext context{.host_backend = chosen_host_backend(),
                      .timeout = timeouts.timeout,
                      .network_interface = chosen_interface(options, cluster),
                      .gradient_dtype = dtype_of(options.gradient_compression)};
  const std::vector<c10::Device> devices =
      select_devices(options.accelerator, devices_to_select(options, cluster), options.ranks_per_device);
  const int local_size = static_cast<int>(devices.size());
  const int ranks = cluster.launcher.empty() ? cluster.num_nodes.value_or(1) * local_size : cluster.world_size;

  const int data_ranks = data_ranks_of(options, ranks);
  JobConfig config = resolve_config(options, data_ranks);
  require_precision_fits(config.precision, devices[0].type());
  const MeshShape shape{options.tensor_parallel, shard_size_of(options, config.sharding, data_ranks),
                        options.sync_batch_norm, config.sharding.shards_parameters()};

  const Membership member =
      join_job(cluster, local_size, timeouts, [&] { return exchange_through_torchrun(cluster, timeouts.timeout); });
  require_same_counts_as_met(cluster, member, options);
  const Placement& placement = member.placement;
  const c10::Device device = own_device(devices, placement, cluster);
  if (cluster.launcher.empty() && !options.num_nodes && read_variable("SLURM_NNODES").value_or("1") != "1" &&
      !read_variable("SLURM_STEP_ID")) {
    config.notices.emplace_back(
        "This job runs on one node of a larger Slurm allocation. To use all, start it with srun.");
  }
  const auto add_notice = [&](std::optional<std::string> text) {
    if (text) config.notices.push_back(std::move(*text));
  };
  const bool has_a_device_each = options.ranks_per_device == 1;
  if (has_a_device_each && !options.devices.count()) add_notice(idle_devices_notice(devices, placement, cluster));
  context.device = device;
  // NCCL refuses two ranks on one GPU.
  const bool wants_device_backend = has_a_device_each && context.host_backend != HostBackend::kGloo;
  context.uses_device_backend = wants_device_backend && device_backend_of(device.type());
  if (device.is_cuda() && wants_device_backend && !context.uses_device_backend && ranks > 1) {
    config.notices.emplace_back(
        "Heddle was built without NCCL's headers, so tensors travel between GPUs through host memory.");
  }
  const Call call{
      concat("launch with ", name_of(config.sharding), " and ", config.precision, " on ", device.type(),
             ", tensor_parallel = ", shape.tensor_size, ", shard_size = ", shape.shard_size,
             ", non_finite_loss = ", options.non_finite_loss, ", gradient_compression = ", options.gradient_compression,
             options.sync_batch_norm ? ", sync_batch_norm" : "",
             context.uses_device_backend ? ", on its own backend" : "", trace ? ", with HEDDLE_PROFILE" : "")};
  context.board = member.board;
  if (ranks > 1 || config.sharding.shards_parameters()) context.gate = std::make_shared<ThreadGate>();
  if (trace) context.timeline = std::make_shared<Timeline>(device);
  prepare_device(device, options);
  if (context.uses_device_backend && ranks > 1) {
    const std::string usual =
        context.network_interface.empty() ? interface_with(member.board->address()) : context.network_interface;
    context.device_interface = choose_nccl_interface(!options.network_interface.empty(), usual);
    context.device_watch = std::make_shared<DeviceWatch>(*member.board, device);
  }
  if (tunings.has(Tuning::kAllocator)) {
    install_host_allocator();
    set_host_caching(config.sharding.shards_optimizer() ? HostCaching::kSmallBlocks : HostCaching::kAll,
                     placement.local_size);
  }
  Mesh mesh = connect_mesh(context, concat("launch", member.launch_number), placement, shape, call);
  const CpuShare cpus = find_cpu_share(*mesh.world, placement);
  if (member.board != nullptr) member.board->has_a_core = cpus.has_a_core();
  const auto sharing = check_devices_differ(*mesh.world, /*may_share=*/placement.local_size > local_size);
  if (has_a_device_each) add_notice(sharing);
  if (placement.rank == 0) {
    std::ranges::for_each(overrides, notice);
    std::ranges::for_each(config.notices, notice);
  }

  if (context.uses_device_backend) connect_devices(mesh);
  share_seed(*mesh.tensor, device);
  if (tunings.has(Tuning::kThreads)) take_threads(cpus);
  use_kernels_of(common_to_all(*mesh.world, tunings));
  std::shared_ptr<detail::Runtime> runtime(new detail::Runtime(std::move(config), placement, device, std::move(mesh)),
                                           DeleteUnlessForked());
  runtime->stop_poll.emplace(runtime->mesh.world, stop_was_asked());
  runtime->journal.resume(runtime->mesh.world->all_gather(unique_digits()).front());
  runtime->tunes_heap = tunings.has(Tuning::kAllocator);
  if (trace) runtime->profile = std::make_unique<Profile>(*trace, *runtime->mesh.world);
  return Fabric(std::move(runtime));
}

}  // namespace heddle
