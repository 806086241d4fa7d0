#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

#include "compat/dispatch_keys.h"

namespace heddle {

/// While it lives, sees each operator that this thread calls, above autocast and autograd. It does not see the
/// operators that those call in turn, nor its own. Watches nest, and all of them see a call.
class OperatorWatch {
 public:
  OperatorWatch(const OperatorWatch&) = delete;
  OperatorWatch& operator=(const OperatorWatch&) = delete;

  virtual void before(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments) = 0;
  virtual void after(std::span<const c10::IValue> /*results*/) {}

  OperatorWatch* const outer;

 protected:
  OperatorWatch();
  ~OperatorWatch();

 private:
  ThreadKeyGuard key_;
};

/// Has `kernel` run every operator that is given a tensor with `kInterceptKey` in its key set. It must redispatch.
void handle_marked_tensors(c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys* kernel);

/// A tensor on `storage`, which may have no memory, that carries `kInterceptKey`. So do the views made of it.
at::Tensor make_marked_tensor(const c10::Storage& storage, at::TensorOptions options, c10::IntArrayRef sizes,
                              c10::IntArrayRef strides, std::int64_t offset);
inline bool is_marked(const at::Tensor& tensor) { return tensor.key_set().has(kInterceptKey); }

/// Calls `visit` with each defined tensor in an operator's argument or result, which may be a list.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) for_each_tensor(element, visit);
  }
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

}  // namespace heddle
