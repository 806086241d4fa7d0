#include "fabric/start_rank.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "base/text.h"
#include "base/unique_digits.h"
#include "comm/device_watch.h"
#include "comm/value_collectives.h"
#include "compat/generators.h"
#include "cpu/allocator.h"
#include "device/selection.h"
#include "fabric/node_share.h"
#include "os/owning_process.h"

namespace heddle {
namespace {

/// Tensor-parallel ranks compute one result together, so their dropout masks must be the same.
void share_seed(Group& group, c10::Device device) {
  if (group.size() == 1) return;
  detail::Leaves leaves{{default_generator().current_seed()}, {}};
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

/// What the ranks must have in common.
Call launch_call(const JobPlan& plan) {
  const Options& options = plan.options;
  return {concat(
      "launch with ", name_of(plan.config.sharding), " and ", plan.config.precision, " on ", plan.devices[0].type(),
      ", tensor_parallel = ", plan.shape.tensor_size, ", shard_size = ", plan.shape.shard_size,
      ", non_finite_loss = ", options.non_finite_loss, ", gradient_compression = ", options.gradient_compression,
      options.sync_batch_norm ? ", sync_batch_norm" : "",
      plan.context.uses_device_backend ? ", on its own backend" : "", plan.trace ? ", with HEDDLE_PROFILE" : "")};
}

CommContext context_of_rank(const JobPlan& plan, const Membership& member, c10::Device device) {
  CommContext context = plan.context;
  context.device = device;
  context.board = member.board;
  if (plan.ranks > 1 || plan.config.sharding.shards_parameters()) context.gate = std::make_shared<ThreadGate>();
  if (plan.trace) context.timeline = std::make_shared<Timeline>(device);
  if (context.uses_device_backend && plan.ranks > 1) {
    context.device_interface = device_interface_for(plan, member.board->address());
    context.device_watch = std::make_shared<DeviceWatch>(*member.board, device);
  }
  return context;
}

}  // namespace

std::shared_ptr<detail::Runtime> start_rank(JobPlan plan, const Membership& member) {
  const bool is_thread = plan.ranks_are == RanksAre::kThreads;
  const Placement& placement = member.placement;
  const c10::Device device = own_device(plan.devices, placement, plan.cluster);
  const auto add_notice = [&](std::optional<std::string> text) {
    if (text && plan.options.ranks_per_device == 1) plan.config.notices.push_back(std::move(*text));
  };
  if (!plan.options.devices.count()) add_notice(idle_devices_notice(plan.devices, placement, plan.cluster));
  prepare_device(device);
  if (plan.tunings.has(Tuning::kAllocator)) {
    set_host_caching(plan.config.sharding.shards_optimizer() ? HostCaching::kSmallBlocks : HostCaching::kAll,
                     is_thread ? 1 : placement.local_size);
  }
  Mesh mesh = connect_mesh(context_of_rank(plan, member, device), concat("launch", member.launch_number), placement,
                           plan.shape, launch_call(plan));
  const CpuShare cpus = find_cpu_share(*mesh.world, placement);
  if (member.board != nullptr) member.board->has_a_core = cpus.has_a_core();
  add_notice(check_devices_differ(*mesh.world, /*may_share=*/placement.local_size > std::ssize(plan.devices)));
  if (plan.tunings.has(Tuning::kThreads)) add_notice(take_threads(cpus, is_thread));
  if (placement.rank == 0) {
    std::ranges::for_each(plan.overrides, notice);
    std::ranges::for_each(plan.config.notices, notice);
  }

  if (plan.context.uses_device_backend) connect_devices(mesh);
  share_seed(*mesh.tensor, device);
  use_kernels_of(common_to_all(*mesh.world, plan.tunings));
  std::shared_ptr<detail::Runtime> runtime(
      new detail::Runtime(std::move(plan.config), placement, device, std::move(mesh), is_thread), DeleteUnlessForked());
  runtime->stop_poll.emplace(runtime->mesh.world, [&request = runtime->stop_request] { return request.was_asked(); });
  runtime->journal.resume(runtime->mesh.world->all_gather(unique_digits()).front());
  runtime->tunes_heap = plan.tunings.has(Tuning::kAllocator);
  if (plan.trace) runtime->profile = std::make_unique<Profile>(*plan.trace, *runtime->mesh.world);
  return runtime;
}

}  // namespace heddle
