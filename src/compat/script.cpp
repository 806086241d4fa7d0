#include "compat/script.h"

#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/serialization/import.h>

#include <utility>

namespace heddle {

torch::jit::Module load_script_on_cpu(const std::string& path) { return torch::jit::load(path, at::Device(at::kCPU)); }

c10::IValue call_unoptimised(const torch::jit::Method& method, std::vector<c10::IValue> inputs) {
  const torch::jit::GraphOptimizerEnabledGuard unoptimised(false);
  return method(std::move(inputs));
}

c10::IValue make_typed_list(const c10::TypePtr& element_type, const std::vector<c10::IValue>& items) {
  c10::impl::GenericList list(element_type);
  for (const c10::IValue& item : items) list.push_back(item);
  return list;
}

}  // namespace heddle
