#include "precision/default_dtype.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "compat/dispatch.h"
#include "compat/operators.h"

namespace heddle {
namespace {

thread_local std::optional<c10::ScalarType> thread_default;

void supply_dtype(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  c10::IValue& dtype = arguments[dtype_position(op.schema())];
  if (thread_default && dtype.isNone() && std::ranges::none_of(arguments, &c10::IValue::isComplexDouble) &&
      (!infers_dtype(op.schema()) || std::ranges::any_of(arguments, &c10::IValue::isDouble))) {
    dtype = *thread_default;
  }
  redispatch_below(kForwardKey, op, keys, stack);
}

}  // namespace

std::optional<c10::ScalarType> thread_default_dtype() { return thread_default; }

std::optional<c10::ScalarType> exchange_thread_default_dtype(std::optional<c10::ScalarType> dtype) {
  if (dtype == thread_default) return dtype;
  static std::once_flag registered;
  std::call_once(registered, [] { intercept_operators<&supply_dtype>(kForwardKey, uses_default_dtype); });
  if (dtype) set_thread_key(kForwardKey, true);
  return std::exchange(thread_default, dtype);
}

}  // namespace heddle
