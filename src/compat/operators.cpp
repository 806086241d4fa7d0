#include "compat/operators.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_fused_adam_ops.h>
#include <ATen/ops/_fused_adamw_ops.h>
#include <ATen/ops/_fused_sgd_ops.h>
#include <ATen/ops/_has_compatible_shallow_copy_type_ops.h>
#include <ATen/ops/_indices_ops.h>
#include <ATen/ops/_lazy_clone_ops.h>
#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/_unsafe_view_ops.h>
#include <ATen/ops/_values_ops.h>
#include <ATen/ops/arange_ops.h>
#include <ATen/ops/batch_norm_ops.h>
#include <ATen/ops/coalesce_ops.h>
#include <ATen/ops/detach_ops.h>
#include <ATen/ops/empty_like_ops.h>
#include <ATen/ops/empty_ops.h>
#include <ATen/ops/empty_strided_ops.h>
#include <ATen/ops/equal_ops.h>
#include <ATen/ops/eye_ops.h>
#include <ATen/ops/full_ops.h>
#include <ATen/ops/index_ops.h>
#include <ATen/ops/indices_ops.h>
#include <ATen/ops/instance_norm_ops.h>
#include <ATen/ops/is_nonzero_ops.h>
#include <ATen/ops/is_same_size_ops.h>
#include <ATen/ops/linspace_ops.h>
#include <ATen/ops/logspace_ops.h>
#include <ATen/ops/new_empty_ops.h>
#include <ATen/ops/new_empty_strided_ops.h>
#include <ATen/ops/normal_ops.h>
#include <ATen/ops/one_hot_ops.h>
#include <ATen/ops/ones_ops.h>
#include <ATen/ops/rand_ops.h>
#include <ATen/ops/randn_ops.h>
#include <ATen/ops/repeat_interleave_ops.h>
#include <ATen/ops/requires_grad_ops.h>
#include <ATen/ops/reshape_ops.h>
#include <ATen/ops/resize_as_ops.h>
#include <ATen/ops/resize_ops.h>
#include <ATen/ops/to_ops.h>
#include <ATen/ops/unsafe_split_ops.h>
#include <ATen/ops/unsafe_split_with_sizes_ops.h>
#include <ATen/ops/values_ops.h>
#include <ATen/ops/zero_ops.h>
#include <ATen/ops/zeros_ops.h>

#include <algorithm>
#include <string_view>

#include "compat/operator_watch.h"

namespace heddle {
namespace {

namespace ops = at::_ops;

/// Any overload of one of `Ops`. The names come from LibTorch's headers, so an operator that is gone does not compile.
template <class... Ops>
bool is_one_of(const c10::FunctionSchema& schema) {
  return ((schema.name() == Ops::name) || ...);
}

template <class Op>
bool has_kernel_on(c10::Device device) {
  const c10::DispatchKey key = c10::computeDispatchKey(at::kFloat, at::kStrided, device);
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(Op::name, Op::overload_name)
      .hasComputedKernelForDispatchKey(key);
}

}  // namespace

bool is_batch_norm(const c10::FunctionSchema& schema) { return is_one_of<ops::batch_norm>(schema); }
bool is_instance_norm(const c10::FunctionSchema& schema) { return is_one_of<ops::instance_norm>(schema); }
bool is_running_statistic(const c10::Argument& argument) { return argument.name().starts_with("running_"); }

std::optional<std::size_t> mode_position(const c10::FunctionSchema& schema) {
  if (schema.getNamespace() != "aten") return {};
  for (const char* name : {"train", "training", "use_input_stats", "dropout_p"}) {
    if (const auto position = schema.argumentIndexWithName(name)) return *position;
  }
  return {};
}

bool is_autocast_on(c10::Device device) {
  return at::autocast::is_autocast_available(device.type()) && at::autocast::is_autocast_enabled(device.type());
}

bool is_autocast(const c10::OperatorHandle& op, c10::Device device) {
  return op.hasKernelForDispatchKey(at::autocast::get_autocast_dispatch_key_from_device_type(device.type()));
}

c10::OperatorHandle reshape_operator() {
  static const c10::OperatorHandle kReshape = c10::Dispatcher::singleton().findSchemaOrThrow(ops::reshape::name, "");
  return kReshape;
}

bool is_to_dtype(const c10::FunctionSchema& schema) {
  return is_one_of<ops::to_dtype>(schema) && schema.overload_name() == ops::to_dtype::overload_name;
}
bool is_to_copy(const c10::FunctionSchema& schema) { return is_one_of<ops::_to_copy>(schema); }
bool is_zero_in_place(const c10::FunctionSchema& schema) { return is_one_of<ops::zero_>(schema); }

bool takes_only_a_shape(const c10::FunctionSchema& schema) {
  return schema.name().ends_with("_like") || schema.name().starts_with("aten::new_");
}

bool needs_no_values(const c10::FunctionSchema& schema) {
  // These are views of a sparse tensor's contents, and would only complain of the layout.
  if (is_one_of<ops::coalesce, ops::indices, ops::values, ops::_indices, ops::_values>(schema)) return false;
  for (const c10::Argument& result : schema.returns()) {
    if (result.alias_info() != nullptr && !is_written(result)) return true;
  }
  return takes_only_a_shape(schema) ||
         is_one_of<ops::detach_, ops::requires_grad_, ops::is_same_size, ops::_has_compatible_shallow_copy_type>(
             schema);
}

bool only_makes_views(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (op.hasTag(at::Tag::inplace_view)) return !is_one_of<ops::resize_, ops::resize_as_>(schema);
  if (is_one_of<ops::_unsafe_view, ops::unsafe_split_Tensor, ops::unsafe_split_with_sizes, ops::is_same_size>(schema))
    return schema.overload_name() != "out" && !schema.overload_name().ends_with("_out");
  // Those that may have to copy, such as `reshape`, are composite.
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !is_written(result);
  };
  return schema.getNamespace() == "aten" && !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         schema.returns().size() == 1 && is_view(schema.returns()[0]) && !schema.name().ends_with("pin_memory");
}

bool only_computes_results(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  return schema.getNamespace() == "aten" && !schema.returns().empty() && !schema.is_mutable() &&
         !draws_random_numbers(op) && std::ranges::none_of(schema.arguments(), is_running_statistic);
}

bool is_pointwise(const c10::OperatorHandle& op) { return op.hasTag(at::Tag::pointwise); }

bool has_out_argument(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.arguments(), &c10::Argument::is_out);
}

bool may_depend_on_storage(const c10::FunctionSchema& schema) {
  return schema.getNamespace() != "aten" || schema.argumentIndexWithName("storage_offset") ||
         is_one_of<ops::_lazy_clone>(schema);
}

bool leaves_memory_uninitialised(const c10::FunctionSchema& schema) {
  return !schema.is_mutable() && is_one_of<ops::empty_memory_format, ops::empty_like, ops::empty_strided,
                                           ops::new_empty, ops::new_empty_strided>(schema);
}

bool is_decided_by_layouts(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  if (!is_one_of<ops::equal>(op.schema())) return false;
  const at::Tensor& first = arguments[0].toTensor();
  const at::Tensor& second = arguments[1].toTensor();
  return first.is_same(second) || first.sizes() != second.sizes();
}

bool reads_values_on_the_host(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::data_dependent_output) || is_one_of<ops::is_nonzero>(op.schema());
}

bool has_shape_from_data(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  if (!op.hasTag(at::Tag::dynamic_output_shape)) return false;
  if (is_one_of<ops::repeat_interleave_Tensor>(op.schema())) return arguments.back().isNone();  // its output_size
  if (is_one_of<ops::one_hot>(op.schema())) return arguments.back().toInt() < 0;                // its number of classes
  if (!is_one_of<ops::index_Tensor>(op.schema())) return true;
  bool has_mask = false;
  for_each_tensor(arguments[1], [&](const at::Tensor& index) { has_mask = has_mask || index.element_size() == 1; });
  return has_mask;
}

bool draws_random_numbers(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::nondeterministic_seeded) || takes_generator(op.schema());
}

bool infers_dtype(const c10::FunctionSchema& schema) { return is_one_of<ops::full, ops::arange>(schema); }

bool uses_default_dtype(const c10::FunctionSchema& schema) {
  return schema.argumentIndexWithName("dtype") &&
         (infers_dtype(schema) || is_one_of<ops::empty_memory_format, ops::zeros, ops::ones, ops::eye, ops::rand,
                                            ops::randn, ops::normal_float_float, ops::linspace, ops::logspace>(schema));
}

std::size_t dtype_position(const c10::FunctionSchema& schema) { return schema.argumentIndexWithName("dtype").value(); }

bool takes_generator(const c10::FunctionSchema& schema) {
  return schema.argumentIndexWithName("generator").has_value();
}

std::size_t generator_position(const c10::FunctionSchema& schema) {
  return schema.argumentIndexWithName("generator").value();
}

bool has_fused_adam(c10::Device device) { return has_kernel_on<ops::_fused_adam_>(device); }
bool has_fused_adamw(c10::Device device) { return has_kernel_on<ops::_fused_adamw_>(device); }
bool has_fused_sgd(c10::Device device) { return has_kernel_on<ops::_fused_sgd_>(device); }

}  // namespace heddle
