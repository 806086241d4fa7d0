#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "compat/reroute.h"
#include "cpu/tunings.h"

namespace heddle {

template <Tuning Switch>
bool is_switched_on() {
  return is_in_use(Switch);
}

/// Offers `Attempt` the CPU's calls of `Op` while the tuning `Switch` is in use.
template <class Op, Tuning Switch, auto Attempt>
void reroute() {
  reroute_on_cpu<Op, &is_switched_on<Switch>, Attempt>();
}

inline bool is_given(const std::optional<at::Tensor>& tensor) { return tensor && tensor->defined(); }

inline bool is_plain_stack_of_maps(const at::Tensor& tensor) {
  return tensor.dim() == 4 && tensor.numel() > 0 && tensor.is_contiguous() &&
         tensor.suggest_memory_format() == at::MemoryFormat::Contiguous;
}

}  // namespace heddle
