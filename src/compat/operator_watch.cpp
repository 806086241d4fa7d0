#include "compat/operator_watch.h"

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <mutex>
#include <utility>

#include "compat/dispatch.h"

namespace heddle {
namespace {

thread_local OperatorWatch* innermost = nullptr;
std::atomic<c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys*> marked_tensor_kernel = nullptr;

void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (auto* kernel = marked_tensor_kernel.load()) return kernel(op, keys, stack);
  redispatch_below(kInterceptKey, op, keys, stack);
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (innermost == nullptr) return run(op, keys, stack);
  OperatorWatch* const watches = std::exchange(innermost, nullptr);
  const auto resume = c10::make_scope_exit([watches] { innermost = watches; });
  for (OperatorWatch* watch = watches; watch != nullptr; watch = watch->outer) {
    watch->before(op.schema(), arguments_of(op, stack));
  }
  run(op, keys, stack);
  for (OperatorWatch* watch = watches; watch != nullptr; watch = watch->outer) {
    watch->after(std::span(*stack).last(op.schema().returns().size()));
  }
}

c10::DispatchKey registered_key() {
  static std::once_flag registered;
  std::call_once(registered,
                 [] { register_fallback(kInterceptKey, torch::CppFunction::makeFromBoxedFunction<&intercept>()); });
  return kInterceptKey;
}

}  // namespace

OperatorWatch::OperatorWatch() : outer(innermost), key_(registered_key()) { innermost = this; }

OperatorWatch::~OperatorWatch() { innermost = outer; }

void handle_marked_tensors(c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys* kernel) {
  marked_tensor_kernel = kernel;
  registered_key();
}

at::Tensor make_marked_tensor(const c10::Storage& storage, at::TensorOptions options, c10::IntArrayRef sizes,
                              c10::IntArrayRef strides, std::int64_t offset) {
  const c10::DispatchKeySet keys({options.computeDispatchKey(), kInterceptKey});
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, options.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return result;
}

}  // namespace heddle
