#pragma once

#include <heddle/detail/python_module.h>
#include <torch/csrc/jit/api/module.h>

#include <filesystem>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace heddle::nn {

/// A TorchScript module as a `torch::nn::Module`, so that `Fabric::setup` takes it. Its parameters and buffers keep
/// Python's names, and `parameters()` lists tied weights once.
class ScriptModule : public detail::PythonModule {
 public:
  /// Reads what `torch.jit.save` wrote. The file is a program: load only one that you trust.
  explicit ScriptModule(const std::filesystem::path& path);
  /// Shares the tensors of `script`.
  explicit ScriptModule(const torch::jit::Module& script);

  /// `Result` may also be a tuple or a vector, as in `forward<std::tuple<Tensor, Tensor>>(x)`.
  template <class Result = torch::Tensor, class... Args>
  Result forward(Args&&... args) {
    return run<Result>("forward", std::forward<Args>(args)...);
  }

  /// Runs a method that Python marked with `@torch.jit.export`.
  template <class Result = torch::Tensor, class... Args>
  Result run(const std::string& method, Args&&... args) {
    std::vector<c10::IValue> inputs;
    (inputs.emplace_back(std::forward<Args>(args)), ...);
    return invoke(method, std::move(inputs)).template to<Result>();
  }

  void train(bool on = true) override;

 private:
  struct Buffer {
    torch::jit::Module owner;
    std::string name;
    torch::Tensor tensor;
  };

  void mirror(const torch::jit::Module& from, torch::nn::Module& to);
  c10::IValue invoke(const std::string& method, std::vector<c10::IValue> inputs);

  torch::jit::Module script_;
  std::vector<Buffer> script_buffers_;
  bool has_checked_eval_ = false;
};

}  // namespace heddle::nn
