#pragma once

#include <torch/nn/module.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "state/exported/setting.h"

namespace heddle::exported {

/// Python's modules, as LibTorch's. They are numbered, and 0 is the root, which lives elsewhere and may move.
class ModuleTree {
 public:
  explicit ModuleTree(const pt2::Program& program);

  [[nodiscard]] const std::string& root_class() const { return root_class_; }
  /// The innermost module that holds a path, which may be a tensor's.
  [[nodiscard]] std::size_t module_at(std::string path) const;
  [[nodiscard]] const std::string& path_of(std::size_t module) const { return modules_[module].path; }
  [[nodiscard]] std::size_t size() const { return modules_.size(); }

  /// Gives the root its children, and every module its tensors. There is one for each of the program's inputs.
  void register_in(torch::nn::Module& root, const pt2::Program& program, const std::vector<at::Tensor>& tensors) const;
  [[nodiscard]] std::vector<bool> training_flags(const torch::nn::Module& root) const;

 private:
  struct Entry {
    std::string path;
    std::size_t parent;
    std::shared_ptr<torch::nn::Module> module;
  };

  std::size_t add(const std::string& path, const std::map<std::string, std::string>& classes);

  std::string root_class_ = "ExportedModule";
  std::vector<Entry> modules_;
  std::map<std::string, std::size_t> numbers_;
};

}  // namespace heddle::exported
