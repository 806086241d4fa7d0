#pragma once

#include <span>
#include <string>

#include "checkpoint/format/pt2/program.h"
#include "checkpoint/format/safetensors.h"

/// Pickles in which tensor i fills storage "i". They use only what `torch.load(weights_only=True)` allows.
namespace heddle::checkpoint {

/// None, or a value.
using PickledLeaf = std::variant<std::monostate, bool, std::int64_t, double, std::string, TensorHeading>;

std::string tree_pickle(const pt2::TreeSpec& tree, std::span<const PickledLeaf> leaves);
/// A dict by the tensors' names.
std::string state_dict_pickle(std::span<const TensorHeading> tensors);

}  // namespace heddle::checkpoint
