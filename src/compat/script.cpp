#include "compat/script.h"

#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/serialization/import.h>

#include <utility>

#include "compat/operators.h"

namespace heddle {
namespace {

/// A branch, which only a scripted module has, may depend on the mode. So this looks at no blocks within.
bool is_fixed_in_training(const torch::jit::Node& node) {
  const c10::FunctionSchema* schema = node.kind().is_aten() ? node.maybeSchema() : nullptr;
  const auto position = schema != nullptr ? mode_position(*schema) : std::nullopt;
  if (!position) return false;
  const auto constant = [&](std::optional<int> index) {
    return index ? torch::jit::toIValue(node.input(*index)) : std::nullopt;
  };
  const auto is_zero = [](const std::optional<c10::IValue>& value) {
    return value && (value->isNone() || (value->isScalar() && !value->toScalar().toBool()));
  };
  for (const char* name : {"p", "dropout", "running_mean"}) {
    if (is_zero(constant(schema->argumentIndexWithName(name)))) return false;
  }
  return constant(*position) && !is_zero(constant(*position));
}

}  // namespace

bool is_pt2_archive(const std::string& path) try {
  return caffe2::serialize::PyTorchStreamReader(path).hasRecord("archive_format");
} catch (const c10::Error&) {
  return false;
}

std::set<std::string> operators_fixed_in_training(const torch::jit::Module& script) {
  std::set<std::string> names;
  for (const torch::jit::Module& module : script.modules()) {
    for (const torch::jit::Method& method : module.get_methods()) {
      for (const torch::jit::Node* node : method.graph()->nodes()) {
        if (is_fixed_in_training(*node)) names.insert(node->kind().toQualString());
      }
    }
  }
  return names;
}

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
