#include "comm/mesh.h"

#include <map>
#include <vector>

#include "base/text.h"

namespace heddle {

Mesh connect_mesh(const Rendezvous& rendezvous, const std::string& name, const Placement& placement, MeshShape shape,
                  const Call& launch) {
  // NCCL can deadlock unless all ranks launch on their communicators in one order, which two threads would not keep.
  const bool launches_in_order = rendezvous.uses_device_backend && (shape.tensor_size > 1 || shape.syncs_batch_norm);
  const auto queue = std::make_shared<WorkQueue>(rendezvous.device, launches_in_order);
  std::map<std::vector<int>, std::shared_ptr<Group>> connected;
  // The `count` ranks, `stride` apart, that include this one.
  const auto line = [&](int count, int stride) {
    std::vector<int> members(count);
    for (int i = 0; i < count; ++i) members[i] = placement.rank + ((i - (placement.rank / stride % count)) * stride);
    return members;
  };
  const auto connect = [&](const char* role, const std::vector<int>& members, std::shared_ptr<WorkQueue> tasks) {
    return std::make_shared<Group>(rendezvous, concat(name, "/", role, members[0]), members, placement.rank,
                                   std::move(tasks));
  };
  const auto shared = [&](const char* role, const std::vector<int>& members) {
    auto& group = connected[members];
    if (!group) group = connect(role, members, queue);
    return group;
  };

  const int data_size = placement.world_size / shape.tensor_size;
  Mesh mesh;
  mesh.world = shared("world", line(placement.world_size, 1));
  mesh.world->agree(launch);
  // Its sums happen in the middle of backward, and must not wait for the buckets under way.
  mesh.tensor = connect("tensor", line(shape.tensor_size, 1), std::make_shared<WorkQueue>());
  mesh.data = shared("data", line(data_size, shape.tensor_size));
  mesh.shard = shared("shard", line(shape.shard_size, shape.tensor_size));
  mesh.replica = shared("replica", line(data_size / shape.shard_size, shape.tensor_size * shape.shard_size));
  if (shape.syncs_batch_norm && data_size > 1) {
    mesh.statistics = connect("statistics", line(data_size, shape.tensor_size), std::make_shared<WorkQueue>());
  }
  return mesh;
}

}  // namespace heddle
