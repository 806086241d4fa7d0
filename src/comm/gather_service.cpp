#include "comm/gather_service.h"

#include <ATen/ops/empty.h>

#include <bit>

namespace heddle {

std::shared_ptr<const UnitShard> GatherService::add(std::string name, at::Tensor values, at::TensorOptions options) {
  // Expired entries are removed only when the size is a power of two, so that adding N units costs O(N).
  if (std::has_single_bit(shards_.size()))
    std::erase_if(shards_, [](const auto& entry) { return entry.second.expired(); });
  auto shard = std::make_shared<const UnitShard>(UnitShard{++last_id_, std::move(name), std::move(values), options});
  shards_.emplace(shard->id, shard);
  return shard;
}

std::shared_ptr<const UnitShard> GatherService::find(std::int64_t id) const {
  const auto entry = shards_.find(id);
  return entry == shards_.end() ? nullptr : entry->second.lock();
}

at::Tensor GatherService::gather(const UnitShard& shard) const {
  at::Tensor whole = at::empty({shard.values.numel() * group_->size()}, shard.options);
  group_->all_gather(whole, shard.values.to(shard.options.dtype()));
  return whole;
}

}  // namespace heddle
