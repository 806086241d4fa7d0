#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <string>

#include "state/exported/setting.h"

/// The arguments that a graph fixes, as LibTorch wants them. Python would convert them on each call.
namespace heddle::exported {

c10::Scalar scalar_of(const pt2::Number& number);
pt2::Number number_of(const c10::Scalar& scalar);
/// Empty unless it is a number.
std::optional<c10::Scalar> scalar_in(const pt2::Argument& argument);

/// The export's device becomes the setting's. A model that ran on an accelerator keeps its work on the CPU there.
inline c10::Device device_for(bool was_on_cpu, const pt2::Program& program, const Setting& setting) {
  return was_on_cpu && program.device != "cpu" ? c10::kCPU : setting.device;
}

/// Without `Optional`.
c10::TypePtr plain_type_of(const c10::TypePtr& type);
/// Boxed calls have plain numbers in place of symbolic ones.
c10::IValue empty_list_of(const c10::TypePtr& element);

/// Empty if it is not of that type, which is not a tensor's.
std::optional<c10::IValue> constant_of(const pt2::Argument& given, const c10::TypePtr& type,
                                       const pt2::Program& program, const Setting& setting);

}  // namespace heddle::exported
