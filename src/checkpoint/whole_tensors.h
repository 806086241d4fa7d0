#pragma once

#include <deque>
#include <span>
#include <vector>

#include "checkpoint/local_shard.h"
#include "comm/mesh.h"

namespace heddle::checkpoint {

/// Throws a `UsageError` if another job has cut the tensor, and this rank does not hold the part that it would here.
void require_cut_for(const Mesh& mesh, const LocalShard& shard, const Call& call);

/// Puts tensors together from the ranks' shards, bit for bit, a message at a time.
class WholeTensors {
 public:
  /// The mesh and the shards must outlive it.
  WholeTensors(const Mesh& mesh, std::vector<const LocalShard*> shards, Call call);
  WholeTensors(const WholeTensors&) = delete;
  WholeTensors& operator=(const WholeTensors&) = delete;
  ~WholeTensors() = default;

  [[nodiscard]] bool has_more() const { return !arrived_.empty() || next_message_ < messages_.size(); }
  /// On the host or on the job's device. Collective, if any of the tensors is sharded or divided.
  at::Tensor next();

 private:
  void gather(std::span<const LocalShard* const> message);

  const Mesh& mesh_;
  std::vector<const LocalShard*> shards_;
  Call call_;
  std::vector<std::span<const LocalShard* const>> messages_;
  std::size_t next_message_ = 0;
  std::deque<at::Tensor> arrived_;
};

}  // namespace heddle::checkpoint
