#pragma once

#include <span>
#include <string>

#include "checkpoint/format/safetensors.h"

namespace heddle::checkpoint {

/// A dict in which tensor i fills storage "i". It uses only what `torch.load(weights_only=True)` allows.
std::string state_dict_pickle(std::span<const TensorHeading> tensors);

}  // namespace heddle::checkpoint
