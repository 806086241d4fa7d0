#include "compat/operator_tap.h"

#include <c10/core/AutogradState.h>

#include <mutex>
#include <utility>

#include "compat/dispatch.h"

namespace heddle {
namespace {

thread_local OperatorTap* active_tap = nullptr;

/// Autograd's key takes such an operator apart, but inference mode skips that key.
bool is_only_composite(const c10::OperatorHandle& op, c10::DispatchKeySet keys) {
  using enum c10::DispatchKey;
  if (!op.hasKernelForDispatchKey(CompositeImplicitAutograd) || op.hasKernelForDispatchKey(CompositeExplicitAutograd))
    return false;
  const c10::BackendComponent backend = keys.highestBackendKey();
  return backend == c10::BackendComponent::InvalidBit ||
         !op.hasKernelForDispatchKey(c10::toRuntimePerBackendFunctionalityKey(Dense, backend));
}

void hand_to_tap(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  OperatorTap* const tap = active_tap;
  if (tap == nullptr) return redispatch_below(kTapKey, op, keys, stack);
  if (is_only_composite(op, keys))
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  const OperatorTap::Switch paused(nullptr);
  tap->on_call(op, *stack);
}

c10::DispatchKey registered_tap_key() {
  static std::once_flag registered;
  std::call_once(registered,
                 [] { register_fallback(kTapKey, torch::CppFunction::makeFromBoxedFunction<&hand_to_tap>()); });
  return kTapKey;
}

}  // namespace

OperatorTap* OperatorTap::active() { return active_tap; }

OperatorTap::Switch::Switch(OperatorTap* tap) : outer_(std::exchange(active_tap, tap)) {}

OperatorTap::Switch::~Switch() { active_tap = outer_; }

OperatorTap::OperatorTap()
    : switch_(this),
      key_(registered_tap_key()),
      had_backward_threads_(c10::AutogradState::get_tls_state().get_multithreading_enabled()) {
  // An accelerator's backward pass would run on a thread of the engine's.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

OperatorTap::~OperatorTap() { c10::AutogradState::get_tls_state().set_multithreading_enabled(had_backward_threads_); }

}  // namespace heddle
