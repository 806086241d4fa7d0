#include "parallel/tensor/divide.h"

#include <heddle/error.h>
#include <heddle/nn/tensor_parallel.h>

#include <algorithm>
#include <map>
#include <vector>

#include "base/text.h"
#include "compat/tensor.h"

namespace heddle {
namespace detail {

struct TensorParallelAccess {
  /// By parameter: the dimension that is divided, or -1.
  using Cuts = std::map<TensorId, std::int64_t>;

  static std::int64_t cut_of(const torch::nn::Module& module, const at::Tensor& parameter) {
    const auto* layer = dynamic_cast<const TensorParallelLayer*>(&module);
    if (layer == nullptr) return -1;
    if (parameter.is_same(layer->bias)) return layer->weight_dim_ == 0 ? 0 : -1;
    return layer->weight_dim_;
  }

  /// Tying by assignment leaves a layer with one weight that is registered and another that is used.
  static std::vector<at::Tensor> parameters_of(const torch::nn::Module& module) {
    std::vector<at::Tensor> parameters = module.parameters(/*recurse=*/false);
    if (const auto* layer = dynamic_cast<const TensorParallelLayer*>(&module)) parameters.push_back(layer->weight);
    return parameters;
  }

  static bool is_divided(const TensorParallelLayer& layer) { return layer.group_ != nullptr; }
  static std::shared_ptr<Group>& group_of(TensorParallelLayer& layer) { return layer.group_; }
  static std::int64_t start_of(const TensorParallelLayer& layer) { return layer.start_; }
  static std::int64_t size_of(const TensorParallelLayer& layer) { return layer.size_; }

  static void divide(TensorParallelLayer& layer, const std::shared_ptr<Group>& group, Divisions& divided) {
    const std::int64_t each = layer.size_ / group->size();
    const std::int64_t with_one_more = layer.size_ % group->size();
    layer.start_ = (group->rank() * each) + std::min<std::int64_t>(group->rank(), with_one_more);
    layer.group_ = group;
    for (const at::Tensor& parameter : parameters_of(layer)) {
      const std::int64_t dim = cut_of(layer, parameter);
      if (dim < 0 || !divided.emplace(identity_of(parameter), Division{dim, layer.start_, layer.size_}).second)
        continue;
      const at::Tensor part =
          parameter.detach().narrow(dim, layer.start_, group->rank() < with_one_more ? each + 1 : each);
      parameter.set_data(part.clone(at::MemoryFormat::Contiguous));
    }
  }
};

}  // namespace detail

Divisions divide_layers(torch::nn::Module& model, const std::shared_ptr<Group>& group) {
  using Access = detail::TensorParallelAccess;
  Divisions divided;
  if (group->size() == 1) return divided;

  std::vector<detail::TensorParallelLayer*> layers;
  Access::Cuts cuts;
  model.apply([&](const std::string& path, torch::nn::Module& module) {
    if (auto* layer = dynamic_cast<detail::TensorParallelLayer*>(&module)) {
      if (Access::is_divided(*layer)) return;  // shared with an earlier model
      if (Access::size_of(*layer) < group->size()) {
        throw UsageError(concat("[setup] Layer \"", path, "\" cannot divide ", Access::size_of(*layer),
                                " features among ", group->size(), " tensor-parallel ranks."));
      }
      layers.push_back(layer);
    }
    for (const at::Tensor& parameter : Access::parameters_of(module)) {
      const std::int64_t cut = Access::cut_of(module, parameter);
      if (cuts.emplace(identity_of(parameter), cut).first->second != cut) {
        throw UsageError(concat("[setup] Layer \"", path,
                                "\" shares a weight with a layer that divides it differently. ",
                                "A VocabParallelEmbedding can be tied to a ColumnParallelLinear."));
      }
    }
  });
  for (detail::TensorParallelLayer* layer : layers) Access::divide(*layer, group, divided);
  return divided;
}

JoinedLayers::JoinedLayers(const torch::nn::Module& model) {
  using Access = detail::TensorParallelAccess;
  TensorSet joined;
  const auto join_layer = [&](detail::TensorParallelLayer& layer) {
    std::shared_ptr<Group>& group = Access::group_of(layer);
    for (const at::Tensor& parameter : Access::parameters_of(layer)) {
      const std::int64_t dim = Access::cut_of(layer, parameter);
      if (dim < 0 || !joined.insert(identity_of(parameter)).second) continue;
      std::vector<std::int64_t> sizes = parameter.sizes().vec();
      sizes[dim] = Access::size_of(layer);
      const Part part{parameter, parameter.variable_data(), dim, Access::start_of(layer)};
      const at::Tensor whole = at::zeros(sizes, parameter.options());
      whole.narrow(dim, part.start, parameter.size(dim)).copy_(part.own_data);
      group->agree({"with_full_parameters, joining a tensor-parallel layer"});
      group->all_reduce(whole, Reduce::kSum);
      parts_.push_back(part);
      parameter.set_data(whole);
    }
    groups_.emplace_back(&group, std::exchange(group, nullptr));
  };
  try {
    for (const auto& module : model.modules()) {
      auto* layer = dynamic_cast<detail::TensorParallelLayer*>(module.get());
      if (layer != nullptr && Access::is_divided(*layer)) join_layer(*layer);
    }
  } catch (...) {
    divide_again();
    throw;
  }
}

JoinedLayers::~JoinedLayers() { divide_again(); }

void JoinedLayers::divide_again() noexcept {
  for (const Part& part : parts_) part.parameter.set_data(part.own_data);
  for (const auto& [member, group] : groups_) *member = group;
}

void JoinedLayers::keep_changes() const {
  for (const Part& part : parts_) {
    part.own_data.copy_(part.parameter.variable_data().narrow(part.dim, part.start, part.own_data.size(part.dim)));
  }
}

}  // namespace heddle
