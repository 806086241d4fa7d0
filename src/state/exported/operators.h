#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <string_view>
#include <unordered_map>

#include "state/exported/setting.h"

namespace heddle::exported {

inline constexpr std::string_view kGradRegion = "torch.ops.higher_order.wrap_with_set_grad_enabled";
inline constexpr std::string_view kAutocastRegion = "torch.ops.higher_order.wrap_with_autocast";
inline constexpr std::string_view kCond = "torch.ops.higher_order.cond";

/// By their targets, such as `torch.ops.aten.add.Tensor`. Regions and arithmetic are not among them.
using Operators = std::unordered_map<std::string, c10::OperatorHandle>;

/// Throws a `CheckpointError` that lists the operators which are unknown, or which an archive may not call.
Operators look_up_operators(const pt2::Program& program);

std::string target_of(const c10::FunctionSchema& schema);

}  // namespace heddle::exported
