#pragma once

#include <ATen/ThreadLocalState.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <functional>
#include <memory>

namespace heddle {

/// A tensor as autograd keeps it for backward. Making one calls the current scope's hooks.
using SavedTensor = torch::autograd::SavedVariable;
using SavedTensorHooks = torch::autograd::SavedVariableHooks;

/// Captures this thread's grad mode, autocast and dispatch keys, which the guard gives to any thread while it lives.
using ThreadModes = at::ThreadLocalState;
using ThreadModesGuard = at::ThreadLocalStateGuard;

/// While it lives, each tensor that autograd saves on this thread goes to hooks made by `make`. The innermost wins.
class SavedTensorScope {
 public:
  using Make = std::function<std::unique_ptr<SavedTensorHooks>()>;

  explicit SavedTensorScope(Make make);
  ~SavedTensorScope();
  SavedTensorScope(const SavedTensorScope&) = delete;
  SavedTensorScope& operator=(const SavedTensorScope&) = delete;

 private:
  Make make_;
  const Make* outer_;
};

}  // namespace heddle
