#pragma once

#include <torch/nn/module.h>

#include <string>
#include <vector>

namespace heddle::detail {

/// A model that was made in Python.
class PythonModule : public torch::nn::Module {
 public:
  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): LibTorch's are not virtual
  /// These list tied weights once, as Python does, so that an optimizer steps them once.
  [[nodiscard]] std::vector<torch::Tensor> parameters(bool recurse = true) const;
  [[nodiscard]] torch::OrderedDict<std::string, torch::Tensor> named_parameters(bool recurse = true) const;
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

 protected:
  using torch::nn::Module::Module;
};

/// As `named_parameters`, but the tied weights of any `PythonModule` in the model come once.
torch::OrderedDict<std::string, torch::Tensor> parameters_of(const torch::nn::Module& model, bool recurse);

}  // namespace heddle::detail
