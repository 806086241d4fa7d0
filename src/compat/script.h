#pragma once

#include <ATen/core/ivalue.h>
#include <torch/csrc/jit/api/module.h>

#include <set>
#include <string>
#include <vector>

/// TorchScript's loader and interpreter, and the typed lists of its archives.
namespace heddle {

torch::jit::Module load_script_on_cpu(const std::string& path);

/// False for a file that is no zip archive too.
bool is_pt2_archive(const std::string& path);

/// Operators such as dropout whose mode is a constant in the script's code, and is that of training.
std::set<std::string> operators_fixed_in_training(const torch::jit::Module& script);

/// Runs a method operator by operator, as a C++ model runs. The optimiser's fused graphs would escape autocast and
/// sharding.
c10::IValue call_unoptimised(const torch::jit::Method& method, std::vector<c10::IValue> inputs);

c10::IValue make_typed_list(const c10::TypePtr& element_type, const std::vector<c10::IValue>& items);

}  // namespace heddle
