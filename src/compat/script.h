#pragma once

#include <ATen/core/ivalue.h>
#include <torch/csrc/jit/api/module.h>

#include <string>
#include <vector>

/// TorchScript's loader and interpreter, and the typed lists of its archives.
namespace heddle {

torch::jit::Module load_script_on_cpu(const std::string& path);

/// Runs a method operator by operator, as a C++ model runs. The optimiser's fused graphs would escape autocast and
/// sharding.
c10::IValue call_unoptimised(const torch::jit::Method& method, std::vector<c10::IValue> inputs);

c10::IValue make_typed_list(const c10::TypePtr& element_type, const std::vector<c10::IValue>& items);

}  // namespace heddle
