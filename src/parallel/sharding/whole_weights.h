#pragma once

#include <memory>

#include "parallel/bucket.h"

namespace heddle {

/// Every rank keeps whole weights, as windows on one flat tensor. It updates its shard of them on `optimizer_device`,
/// and the ranks then exchange the shards.
std::unique_ptr<WeightStore> make_whole_weights(Bucket& bucket, c10::Device optimizer_device);

}  // namespace heddle
