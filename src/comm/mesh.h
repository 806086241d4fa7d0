#pragma once

#include <memory>
#include <string>

#include "cluster/placement.h"
#include "comm/group.h"
#include "comm/transfer_scheduler.h"

namespace heddle {

/// A rank's group along each axis of the job: world = data x tensor, and data = replica x shard. Consecutive ranks form
/// a tensor group, and consecutive data ranks a shard group.
///
/// `data`, `shard` and `replica` share one agreement, so a rank that waits in any of them serves all three. So does
/// `world`, unless there is tensor parallelism.
struct Mesh {
  std::shared_ptr<Group> world;
  /// Ranks that take the same batch and hold different parts of the tensor-parallel layers.
  std::shared_ptr<Group> tensor;
  /// Ranks that hold the same layers and take different batches.
  std::shared_ptr<Group> data;
  /// The data ranks among which one copy of the sharded state is divided.
  std::shared_ptr<Group> shard;
  /// The data ranks that hold the same shard.
  std::shared_ptr<Group> replica;
  std::shared_ptr<TransferScheduler> scheduler;
};

struct MeshShape {
  int tensor_size = 1;
  int shard_size = 1;
  bool syncs_batch_norm = false;
  bool shards_parameters = false;
};

/// Collective. The ranks first agree on `launch`, which must describe `shape`.
Mesh connect_mesh(const CommContext& context, const std::string& name, const Placement& placement, MeshShape shape,
                  const Call& launch);

/// Connects every group's devices, which would otherwise happen in the first backward, when memory is scarcest.
void connect_devices(const Mesh& mesh);

/// The same ranks on connections of their own, for a thread that works beside the loop. Collective, once per group.
std::shared_ptr<Group> connect_in_background(const Group& group);

}  // namespace heddle
