#pragma once

#include <ATen/core/function_schema.h>
#include <c10/core/Device.h>

#include <cstddef>

/// The ATen operators that Heddle recognises by name, and the arguments that it finds by name or position.
namespace heddle {

bool is_batch_norm(const c10::FunctionSchema& schema);
bool is_instance_norm(const c10::FunctionSchema& schema);
/// The normalisation operators update these without saying so in their schemas.
bool is_running_statistic(const c10::Argument& argument);

/// `_to_copy(self, dtype, ...)`, in which autocast's casts end.
bool is_to_copy(const c10::FunctionSchema& schema);
/// `zero_(self)`, which `zero_grad` may call.
bool is_zero_in_place(const c10::FunctionSchema& schema);
/// Whether it reads only its arguments' shapes and flags. Views count: one that has to copy calls another operator.
bool needs_no_values(const c10::FunctionSchema& schema);

/// Factories such as `zeros`, whose result has the default dtype unless they are given one.
bool uses_default_dtype(const c10::FunctionSchema& schema);
/// Those of them that use the default only if an argument is a real number, and otherwise return integers.
bool infers_dtype(const c10::FunctionSchema& schema);
std::size_t dtype_position(const c10::FunctionSchema& schema);

/// Random operators without such an argument, such as `dropout`, end in a call to one that has it.
bool takes_generator(const c10::FunctionSchema& schema);
std::size_t generator_position(const c10::FunctionSchema& schema);

bool has_fused_adam(c10::Device device);
bool has_fused_adamw(c10::Device device);
bool has_fused_sgd(c10::Device device);

}  // namespace heddle
