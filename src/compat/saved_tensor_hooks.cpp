#include "compat/saved_tensor_hooks.h"

#include <heddle/error.h>
#include <torch/csrc/autograd/engine.h>

#include <utility>

namespace heddle {
namespace {

using torch::autograd::Engine;

thread_local const SavedTensorScope::Make* innermost_hooks = nullptr;

/// Leaves the work to LibTorch's engine, because device threads start once per process, for whichever runs first.
/// The parameters of `execute` vary by version.
template <class Execute>
struct DelegatingEngine;
template <class Result, class... Args>
struct DelegatingEngine<Result (Engine::*)(Args...)> : Engine {
  Result execute(Args... args) override { return get_base_engine().execute(args...); }
};

// LibTorch's own stack of these hooks holds Python objects. In C++, the only way in is to be the engine.
struct HookedEngine final : DelegatingEngine<decltype(&Engine::execute)> {
  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return innermost_hooks != nullptr ? (*innermost_hooks)() : nullptr;
  }

  static Engine& instance() {
    static HookedEngine engine;
    return engine;
  }
};

void install_engine() {
  const Engine* current = &Engine::get_default_engine();
  if (current == &HookedEngine::instance()) return;
  if (current != &Engine::get_base_engine()) {
    throw UsageError("[recompute] This process has replaced LibTorch's autograd engine, as Python's torch does.");
  }
  torch::autograd::set_default_engine_stub(&HookedEngine::instance);
}

}  // namespace

SavedTensorScope::SavedTensorScope(Make make) : make_(std::move(make)), outer_(innermost_hooks) {
  install_engine();
  innermost_hooks = &make_;
}

SavedTensorScope::~SavedTensorScope() { innermost_hooks = outer_; }

}  // namespace heddle
