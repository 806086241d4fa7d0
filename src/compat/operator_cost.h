#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <string_view>

namespace heddle {

/// The multiply-adds in a call of the operator `name`, such as "aten::mm". Empty for an operator that only calls
/// others, or whose arithmetic is slight.
std::optional<double> multiply_adds(std::string_view name, c10::ArrayRef<const c10::IValue> inputs);

}  // namespace heddle
