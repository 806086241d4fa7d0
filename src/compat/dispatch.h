#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <mutex>
#include <span>

#include "compat/dispatch_keys.h"

namespace heddle {

// The Library objects below are never freed: that would unregister kernels which other threads may be using at exit.

inline void register_fallback(c10::DispatchKey key, torch::CppFunction kernel) {
  (new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__))->fallback(std::move(kernel));
}

/// Operators that have no kernel on `key` skip it.
inline void let_operators_through(c10::DispatchKey key) {
  static std::mutex mutex;  // two jobs may want kernels on one key at the same time
  const std::scoped_lock lock(mutex);
  if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(key)) {
    register_fallback(key, torch::CppFunction::makeFallthrough());
  }
}

/// Runs `Kernel` on `key` for the ATen operators that `wanted` picks. The others pass through at no cost.
/// Call it once for each kernel.
template <c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys* Kernel>
void intercept_operators(c10::DispatchKey key, bool (*wanted)(const c10::FunctionSchema&)) {
  let_operators_through(key);
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.getNamespace() != "aten") continue;
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && wanted(op->schema())) {
      aten->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<Kernel>());
    }
  }
}

/// Continues a boxed call with the keys below `key`.
inline void redispatch_below(c10::DispatchKey key, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                             torch::jit::Stack* stack) {
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), stack);
}

/// The arguments of a boxed call, which are the last values on its stack.
inline std::span<c10::IValue> arguments_of(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  return std::span(*stack).last(op.schema().arguments().size());
}

/// Ends a boxed call with one result, in place of running its operator.
inline void return_from(const c10::OperatorHandle& op, torch::jit::Stack* stack, c10::IValue result) {
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->push_back(std::move(result));
}

}  // namespace heddle
