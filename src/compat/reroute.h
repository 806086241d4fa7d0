#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/mm_ops.h>  // for the namespace
#include <torch/library.h>

#include <optional>
#include <string_view>
#include <utility>

#include "compat/dispatch_keys.h"

namespace heddle {

/// ATen's operators as types, each from its header `<ATen/ops/NAME_ops.h>`.
namespace aten_ops = at::_ops;

template <class Op, auto IsOn, auto Attempt, class Schema = typename Op::schema>
struct Rerouted;

template <class Op, auto IsOn, auto Attempt, class Result, class... Args>
struct Rerouted<Op, IsOn, Attempt, Result(Args...)> {
  static Result call(c10::DispatchKeySet keys, Args... args) {
    keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
    if (IsOn() && keys.highestPriorityTypeId() == c10::DispatchKey::CPU) {
      const NoAutocastGuard no_autocast;
      if (std::optional<Result> result = Attempt(args...)) return *std::move(result);
    }
    return Op::redispatch(keys, std::forward<Args>(args)...);
  }
};

/// While `IsOn()`, offers `Attempt` each call of the ATen operator `Op` on dense CPU tensors. What it declines by
/// returning nothing, bad arguments included, goes on to LibTorch. BackendSelect lies below autograd, and LibTorch uses
/// it only for factories, so no kernel is overridden.
template <class Op, auto IsOn, auto Attempt>
void reroute_on_cpu() {
  static_assert(std::string_view(Op::overload_name).empty(), "the kernel is registered for the default overload");
  // Never freed: that would unregister a kernel which other threads may be using at exit.
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  aten->impl(Op::name, TORCH_FN((Rerouted<Op, IsOn, Attempt>::call)));
}

}  // namespace heddle
