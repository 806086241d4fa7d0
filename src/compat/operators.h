#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/Device.h>

#include <cstddef>
#include <optional>
#include <span>

/// The ATen operators that Heddle recognises by name, and the arguments that it finds by name or position.
namespace heddle {

bool is_batch_norm(const c10::FunctionSchema& schema);
bool is_instance_norm(const c10::FunctionSchema& schema);
/// The normalisation operators update these without saying so in their schemas.
bool is_running_statistic(const c10::Argument& argument);

/// The argument that `eval()` changes, if it has one: a flag, or attention's rate of dropout.
std::optional<std::size_t> mode_position(const c10::FunctionSchema& schema);

bool is_autocast_on(c10::Device device);
/// Whether autocast casts its arguments, on a device where that is on.
bool is_autocast(const c10::OperatorHandle& op, c10::Device device);

c10::OperatorHandle reshape_operator();

/// `_to_copy(self, dtype, ...)`, in which autocast's casts end.
bool is_to_copy(const c10::FunctionSchema& schema);
/// `to(self, dtype, non_blocking, copy, memory_format)`, with which they begin.
bool is_to_dtype(const c10::FunctionSchema& schema);
/// `zero_(self)`, which `zero_grad` may call.
bool is_zero_in_place(const c10::FunctionSchema& schema);
/// `zeros_like`, `new_ones` and their kin.
bool takes_only_a_shape(const c10::FunctionSchema& schema);
/// Whether it reads only its arguments' shapes and flags. Views count: one that has to copy calls another operator.
bool needs_no_values(const c10::FunctionSchema& schema);

/// Whether it does no more than point tensors at memory that exists, or change their flags.
bool only_makes_views(const c10::OperatorHandle& op);
/// Whether a call whose results are not used may be left out.
bool only_computes_results(const c10::OperatorHandle& op);
bool is_pointwise(const c10::OperatorHandle& op);
bool has_out_argument(const c10::FunctionSchema& schema);
/// Whether it may keep a tensor, or look at its storage beyond its elements. Any operator but ATen's may.
bool may_depend_on_storage(const c10::FunctionSchema& schema);
bool leaves_memory_uninitialised(const c10::FunctionSchema& schema);
/// `equal` of tensors of different shapes, or of a tensor and itself, by which LibTorch's attention picks a path.
bool is_decided_by_layouts(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);
bool reads_values_on_the_host(const c10::OperatorHandle& op);
bool has_shape_from_data(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);
bool draws_random_numbers(const c10::OperatorHandle& op);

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
