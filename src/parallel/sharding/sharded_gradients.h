#pragma once

#include <memory>

#include "parallel/bucket.h"

namespace heddle {

/// Each rank keeps its shard of the gradients, on `home`. A whole bucket of them exists only until it has been sent.
/// `.grad()` is a token without values: it shows that there is a gradient, and `zero_grad` works on it.
std::unique_ptr<GradientStore> make_sharded_gradients(Bucket& bucket, double scale, c10::Device home);

}  // namespace heddle
