#pragma once

#include <heddle/state.h>

#include <functional>
#include <string>
#include <vector>

namespace heddle::detail {

/// Lets the per-element state in an optimizer's archive be told from the rest, and so follow its parameters to other
/// shards. It is found in a list with one tensor per parameter, or under a parameter's address, as LibTorch puts it.
struct OptimizedTensors {
  /// As the optimizer lists them in a step.
  std::vector<at::Tensor> listed;
  /// Other arrays load only where this is the same.
  std::string layout;
  std::function<void(const std::string& key, std::size_t index, at::Tensor& values)> transfer_state_of;
};

void transfer_serialized(Archive& archive, const std::string& key,
                         const std::function<void(torch::serialize::OutputArchive&)>& save,
                         const std::function<void(torch::serialize::InputArchive&)>& load,
                         const OptimizedTensors* optimized);

}  // namespace heddle::detail
