#include "parallel/grouping.h"

#include <heddle/error.h>
#include <heddle/module.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <tuple>

#include "base/class_name.h"
#include "compat/tensor.h"

namespace heddle {
namespace {

using UnitOf = std::map<TensorId, const torch::nn::Module*>;

/// The innermost unit around each parameter's first appearance.
void assign_units(const torch::nn::Module& module, const torch::nn::Module* unit, const Grouping& grouping,
                  UnitOf& units) {
  if (grouping.is_unit(module)) unit = &module;
  for (const at::Tensor& tensor : module.parameters(/*recurse=*/false)) units.emplace(identity_of(tensor), unit);
  for (const auto& child : module.children()) assign_units(*child, unit, grouping, units);
}

}  // namespace

std::function<bool(const torch::nn::Module&)> units_named(std::vector<std::string> class_names) {
  return [names = std::move(class_names)](const torch::nn::Module& module) {
    return std::ranges::any_of(names, [&](const std::string& name) { return is_class_named(module.name(), name); });
  };
}

std::vector<std::vector<Parameter>> group_into_buckets(std::vector<Parameter> parameters,
                                                       const torch::nn::Module& model, const Grouping& grouping) {
  UnitOf units;
  if (grouping.is_unit) {
    assign_units(model, nullptr, grouping, units);
    if (std::ranges::all_of(units | std::views::values, std::logical_not())) {
      throw UsageError("[setup] ModuleOptions::units matches no module that has parameters.");
    }
  }

  struct Open {
    std::size_t index = 0;
    std::size_t bytes = 0;
  };
  std::vector<std::vector<Parameter>> buckets;
  std::map<std::tuple<const torch::nn::Module*, c10::ScalarType, bool, bool>, Open> open;
  for (Parameter& parameter : parameters | std::views::reverse) {
    const at::Tensor& tensor = parameter.tensor;
    const bool is_vector = tensor.dim() <= 1;
    const auto* unit = is_vector && grouping.pools_vectors_of_units ? nullptr : units[identity_of(tensor)];
    const bool pooled = unit == nullptr && is_vector && grouping.pools_vectors;
    const auto [entry, is_new] = open.try_emplace({unit, tensor.scalar_type(), tensor.requires_grad(), pooled});
    const std::size_t most = entry->second.index == 0 ? grouping.first_bucket_bytes : grouping.bucket_bytes;
    if (is_new || (unit == nullptr && entry->second.bytes + tensor.nbytes() > most)) {
      entry->second = {buckets.size(), 0};
      buckets.emplace_back();
    }
    entry->second.bytes += tensor.nbytes();
    buckets[entry->second.index].push_back(std::move(parameter));
  }
  return buckets;
}

}  // namespace heddle
