#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "comm/group.h"

namespace heddle {

/// The same on all ranks if their buffers can be copied to each other, one by one.
std::uint64_t fingerprint_of_forms(std::span<const at::Tensor> buffers);

struct BufferMatch {
  /// Those that have one name, shape and dtype on all ranks, in an order that all ranks share.
  std::vector<at::Tensor> alike;
  /// Describes the first of the others, if there are any.
  std::string difference;
};

/// Compares the ranks' buffers of some models, which have the same numbers on all. The ranks must have agreed.
BufferMatch match_buffers(Group& group, const std::map<std::int64_t, const torch::nn::Module*>& models);

}  // namespace heddle
