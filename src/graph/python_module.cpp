#include <heddle/detail/python_module.h>

#include "compat/tensor.h"

namespace heddle::detail {

torch::OrderedDict<std::string, torch::Tensor> parameters_of(const torch::nn::Module& model, bool recurse) {
  TensorSet from_python;
  model.apply([&](const torch::nn::Module& part) {
    if (dynamic_cast<const PythonModule*>(&part) == nullptr) return;
    for (const torch::Tensor& parameter : part.parameters()) from_python.insert(identity_of(parameter));
  });
  if (from_python.empty()) return model.named_parameters(recurse);
  torch::OrderedDict<std::string, torch::Tensor> listed;
  TensorSet seen;
  for (const auto& parameter : model.named_parameters(recurse)) {
    TensorId identity = identity_of(*parameter);
    if (!from_python.contains(identity) || seen.insert(identity).second) listed.insert(parameter.key(), *parameter);
  }
  return listed;
}

std::vector<torch::Tensor> PythonModule::parameters(bool recurse) const { return named_parameters(recurse).values(); }

torch::OrderedDict<std::string, torch::Tensor> PythonModule::named_parameters(bool recurse) const {
  return parameters_of(*this, recurse);
}

}  // namespace heddle::detail
