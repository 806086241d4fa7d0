#include "state/exported/module_tree.h"

namespace heddle::exported {
namespace {

std::string parent_path(const std::string& path) {
  return path.substr(0, path.find('.') == std::string::npos ? 0 : path.rfind('.'));
}

std::string last_name(const std::string& path) { return path.substr(path.rfind('.') + 1); }

bool is_registered(const pt2::Input& input) {
  return input.role == pt2::Input::Role::kParameter || input.role == pt2::Input::Role::kBuffer;
}

}  // namespace

ModuleTree::ModuleTree(const pt2::Program& program) : modules_(1), numbers_{{"", 0}} {
  std::map<std::string, std::string> classes;
  for (const pt2::ModuleCall& call : program.calls) classes.emplace(call.path, call.class_name);
  if (classes.contains("")) root_class_ = classes[""];
  for (const std::string& path : program.modules) add(path, classes);
  for (const pt2::Input& input : program.inputs) {
    if (is_registered(input)) add(parent_path(input.name), classes);
  }
}

std::size_t ModuleTree::add(const std::string& path, const std::map<std::string, std::string>& classes) {
  if (const auto found = numbers_.find(path); found != numbers_.end()) return found->second;
  if (modules_.size() > pt2::kMostNodes) checkpoint::malformed("it has more than ", pt2::kMostNodes, " modules");
  const std::size_t parent = add(parent_path(path), classes);
  // The file has no class for a module that was never called, such as a ModuleList.
  const auto known = classes.find(path);
  modules_.push_back(
      {path, parent, std::make_shared<torch::nn::Module>(known != classes.end() ? known->second : "Module")});
  return numbers_[path] = modules_.size() - 1;
}

std::size_t ModuleTree::module_at(std::string path) const {
  path.resize(std::min(path.size(), pt2::kMostNameBytes));
  while (!numbers_.contains(path)) path = parent_path(path);
  return numbers_.at(path);
}

void ModuleTree::register_in(torch::nn::Module& root, const pt2::Program& program,
                             const std::vector<at::Tensor>& tensors) const try {
  const auto module = [&](std::size_t number) -> auto& { return number == 0 ? root : *modules_[number].module; };
  for (const Entry& entry : std::span(modules_).subspan(1))
    module(entry.parent).register_module(last_name(entry.path), entry.module);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [role, name] = program.inputs[i];
    if (!is_registered(program.inputs[i])) continue;
    torch::nn::Module& owner = module(numbers_.at(parent_path(name)));
    if (role == pt2::Input::Role::kBuffer) {
      owner.register_buffer(last_name(name), tensors[i]);
    } else {
      owner.register_parameter(last_name(name), tensors[i], tensors[i].requires_grad());
    }
  }
} catch (const c10::Error& error) {
  checkpoint::malformed("its names do not form a tree of modules: ", error.what_without_backtrace());
}

std::vector<bool> ModuleTree::training_flags(const torch::nn::Module& root) const {
  std::vector<bool> flags = {root.is_training()};
  for (const Entry& entry : std::span(modules_).subspan(1)) flags.push_back(entry.module->is_training());
  return flags;
}

}  // namespace heddle::exported
