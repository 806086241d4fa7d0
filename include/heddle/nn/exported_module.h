#pragma once

#include <heddle/detail/python_module.h>
#include <heddle/detail/tree.h>

#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace heddle {
namespace detail {
class ImportedModel;
}  // namespace detail

namespace nn {

struct ExportedOptions {
  /// Python's classes whose calls keep only their inputs for backward, as under `heddle::recompute`.
  std::vector<std::string> recompute = {};
};

/// A model from Python's `torch.export.save`, as a `torch::nn::Module`. Its modules, parameters and buffers keep
/// Python's names, and `parameters()` lists tied weights once.
class ExportedModule : public detail::PythonModule {
 public:
  /// Throws a `CheckpointError` if the file is damaged, or needs an operator that this program lacks.
  explicit ExportedModule(const std::filesystem::path& path, const ExportedOptions& options = {});

  /// Takes the arguments of the export in their order, keyword arguments last. For a model with several outputs,
  /// `Result` is a tuple, a vector or a map, as in `forward<std::tuple<Tensor, Tensor>>(x)`.
  template <class Result = torch::Tensor, class... Args>
  Result forward(const Args&... args) {
    return detail::from_tree<Result>(invoke({detail::to_tree(args)...}));
  }

  void train(bool on = true) override;

 private:
  explicit ExportedModule(std::shared_ptr<detail::ImportedModel> model);

  detail::Tree invoke(const std::vector<detail::Tree>& arguments);

  std::shared_ptr<detail::ImportedModel> model_;
};

}  // namespace nn
}  // namespace heddle
