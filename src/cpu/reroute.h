#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <optional>
#include <utility>

#include "cpu/tunings.h"

namespace heddle {

template <class Op, Tuning Switch, auto Attempt, class Schema = typename Op::schema>
struct Rerouted;

template <class Op, Tuning Switch, auto Attempt, class Result, class... Args>
struct Rerouted<Op, Switch, Attempt, Result(Args...)> {
  static Result call(c10::DispatchKeySet keys, Args... args) {
    keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
    if (is_in_use(Switch) && keys.highestPriorityTypeId() == c10::DispatchKey::CPU) {
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      if (std::optional<Result> result = Attempt(args...)) return *std::move(result);
    }
    return Op::redispatch(keys, std::forward<Args>(args)...);
  }
};

/// Offers `Attempt` each call of the ATen operator `Op` on dense CPU tensors. What it declines by returning nothing,
/// bad arguments included, goes on to LibTorch. BackendSelect lies below autograd and is free for these operators, so
/// no kernel is overridden.
template <class Op, Tuning Switch, auto Attempt>
void reroute() {
  // Never freed: that would unregister a kernel which other threads may be using at exit.
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  aten->impl(Op::name, TORCH_FN((Rerouted<Op, Switch, Attempt>::call)));
}

inline bool is_given(const std::optional<at::Tensor>& tensor) { return tensor && tensor->defined(); }

}  // namespace heddle
