#pragma once

#include <memory>

#include "parallel/bucket.h"

namespace heddle {

/// Every rank keeps whole gradients, as windows on one flat tensor that is averaged in place. `scale` is as in `pack`.
std::unique_ptr<GradientStore> make_whole_gradients(Bucket& bucket, double scale);

}  // namespace heddle
