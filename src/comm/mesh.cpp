#include "comm/mesh.h"

#include <vector>

#include "base/text.h"

namespace heddle {

Mesh connect_mesh(const CommContext& context, const std::string& name, const Placement& placement, MeshShape shape,
                  const Call& launch) {
  // The `count` ranks, `stride` apart, that include this one.
  const auto line = [&](int count, int stride) {
    std::vector<int> members(count);
    for (int i = 0; i < count; ++i) members[i] = placement.rank + ((i - (placement.rank / stride % count)) * stride);
    return members;
  };
  const auto name_of_axis = [&](const char* axis, const std::vector<int>& members) {
    return concat(name, "/", axis, members[0]);
  };
  const auto agreement_of = [&](const char* axis, const std::vector<int>& members, std::shared_ptr<WorkQueue> queue) {
    return std::make_shared<Agreement>(context, name_of_axis(axis, members), members, std::move(queue));
  };
  const auto group_of = [&](const char* axis, const std::vector<int>& members, std::shared_ptr<Agreement> agreement) {
    return std::make_shared<Group>(context, name_of_axis(axis, members), members, std::move(agreement));
  };

  // NCCL can deadlock unless all ranks launch on their communicators in one order, which two threads would not keep.
  const bool launches_in_order = context.uses_device_backend && shape.tensor_size > 1;
  const auto queue = std::make_shared<WorkQueue>(context.device, launches_in_order, context.timeline);
  const std::vector<int> world = line(placement.world_size, 1);
  const auto of_world = agreement_of("world", world, queue);
  of_world->agree(launch);

  Mesh mesh;
  mesh.world = mesh.data = group_of("world", world, of_world);
  // Its sums happen in the middle of backward, and must not wait for the buckets under way.
  const std::vector<int> tensor = line(shape.tensor_size, 1);
  mesh.tensor = group_of("tensor", tensor, agreement_of("tensor", tensor, std::make_shared<WorkQueue>()));

  const int data_size = placement.world_size / shape.tensor_size;
  auto of_data = of_world;
  if (shape.tensor_size > 1) {
    const std::vector<int> data = line(data_size, shape.tensor_size);
    of_data = agreement_of("data", data, queue);
    mesh.data = group_of("data", data, of_data);
    of_world->set_inner(of_data, /*agrees_first=*/shape.shards_parameters);
  }
  const auto within_data = [&](const char* axis, int count, int stride) {
    return count == data_size ? mesh.data : group_of(axis, line(count, stride), of_data);
  };
  mesh.shard = within_data("shard", shape.shard_size, shape.tensor_size);
  mesh.replica = within_data("replica", data_size / shape.shard_size, shape.tensor_size * shape.shard_size);
  // Batch norm's sums are calls in the middle of a pass, and each would end a replay. Under tensor parallelism, ranks
  // that wait for each other in different groups are diagnosed only if they wait in rounds.
  const bool replays = !shape.syncs_batch_norm && shape.tensor_size == 1;
  mesh.scheduler = std::make_shared<TransferScheduler>(mesh.data, mesh.shard, replays);
  return mesh;
}

void connect_devices(const Mesh& mesh) {
  for (const auto& group : {mesh.world, mesh.tensor, mesh.data, mesh.shard, mesh.replica}) group->connect_devices();
}

std::shared_ptr<Group> connect_in_background(const Group& group) {
  CommContext context = group.context();
  context.in_background = true;
  context.gate = nullptr;
  context.uses_device_backend = false;
  context.device_watch = nullptr;
  const std::string name = group.name() + "/background";
  return std::make_shared<Group>(
      context, name, group.members(),
      std::make_shared<Agreement>(context, name, group.members(), std::make_shared<WorkQueue>()));
}

}  // namespace heddle
