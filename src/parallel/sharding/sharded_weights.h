#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "parallel/bucket.h"
#include "parallel/sharding/residency.h"

namespace heddle {

struct ShardHomes {
  c10::Device weights;
  c10::Device optimizer;
};

/// Each rank keeps its shard of the weights. The parameters become tensors without memory, which `residency` fills
/// when an operator needs them: in `autocast_dtype` if autocast would cast them anyway.
std::unique_ptr<WeightStore> make_sharded_weights(Bucket& bucket, std::shared_ptr<Residency> residency,
                                                  ShardHomes homes, std::optional<c10::ScalarType> autocast_dtype,
                                                  const CopyRange& copy_range);

}  // namespace heddle
