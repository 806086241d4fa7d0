#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "comm/group.h"

namespace heddle {

/// This rank's part of a unit of weights that any rank may ask for.
struct UnitShard {
  /// The same on every rank, and above 0.
  std::int64_t id;
  std::string name;
  at::Tensor values;
  /// The dtype and device of the gathered unit.
  at::TensorOptions options;
};

/// Knows the shards that this rank holds, and contributes them to all-gathers. `TransferScheduler` decides when.
class GatherService {
 public:
  explicit GatherService(std::shared_ptr<Group> group) : group_(std::move(group)) {}

  /// Every rank must add the same units in the same order. A unit is on offer for as long as the result lives.
  std::shared_ptr<const UnitShard> add(std::string name, at::Tensor values, at::TensorOptions options);
  /// Null if this rank has dropped it.
  [[nodiscard]] std::shared_ptr<const UnitShard> find(std::int64_t id) const;
  [[nodiscard]] bool has_ever_had_units() const { return last_id_ > 0; }

  /// Collective. If memory runs out, it throws before the transfer, and may be called again.
  [[nodiscard]] at::Tensor gather(const UnitShard& shard) const;
  [[nodiscard]] const Group& group() const { return *group_; }

 private:
  std::shared_ptr<Group> group_;
  std::map<std::int64_t, std::weak_ptr<const UnitShard>> shards_;
  std::int64_t last_id_ = 0;
};

}  // namespace heddle
