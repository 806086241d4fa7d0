#pragma once

#include <heddle/call_site.h>
#include <heddle/detail/python_module.h>
#include <heddle/detail/tree.h>

#include <concepts>
#include <filesystem>
#include <functional>
#include <tuple>
#include <utility>
#include <vector>

namespace heddle::nn {
class ExportedModule;
}  // namespace heddle::nn

namespace heddle::detail {

/// Notes the caller's line, where a default argument cannot follow the others.
struct PathAndSite {
  template <std::convertible_to<std::filesystem::path> Path>
  PathAndSite(const Path& where, CallSite caller = CallSite::current()) : path(where), site(caller) {}

  std::filesystem::path path;
  CallSite site;
};

/// A model's `forward` with sample arguments, without their types.
struct ExportCall {
  const torch::nn::Module& model;
  /// A tuple.
  Tree arguments;
  /// Calls `forward` with these in place of the arguments' tensors.
  std::function<Tree(const std::vector<at::Tensor>&)> run;
};

template <class Result, class Impl, class... Args>
ExportCall export_call(Impl& model, const std::tuple<Args...>& arguments) {
  const auto forward = [&model](Args&... each) {
    if constexpr (!std::is_void_v<Result>) {
      return to_tree(model.template forward<Result>(each...));
    } else if constexpr (std::derived_from<Impl, PythonModule>) {  // which knows the structure of its result
      using Whole = std::conditional_t<std::derived_from<Impl, nn::ExportedModule>, Tree, c10::IValue>;
      return to_tree(model.template forward<Whole>(each...));
    } else {
      return to_tree(model.forward(each...));
    }
  };
  return {model, to_tree(arguments), [forward, arguments](const std::vector<at::Tensor>& given) {
            auto next = given.begin();
            auto replaced = map_tensors(arguments, [&](const at::Tensor& /*sample*/) { return *next++; });
            return std::apply(forward, replaced);
          }};
}

}  // namespace heddle::detail
