#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "support/host_device/parts.h"

namespace heddle::testing::host_device {
namespace {

constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);

// Replaces each tensor in `value`, which may be a list, by `function` of it.
template <class Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), function));
  return list;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// As on CUDA, an operand may stay on the CPU only if it is a lone scalar that is just read, or an index.
c10::Device common_device(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> values) {
  std::optional<c10::Device> common;
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (values[i].isDevice() && !common) common = values[i].toDevice();
    map_tensors(values[i], [&](const at::Tensor& tensor) {
      const bool is_scalar = values[i].isTensor() && tensor.dim() == 0 && !is_written(argument);
      if (tensor.is_cpu() && (is_scalar || values[i].isOptionalTensorList())) return tensor;
      if (!common) common = tensor.device();
      TORCH_CHECK(tensor.device() == *common, "Expected all tensors to be on the same device, but found at least two ",
                  "devices, ", *common, " and ", tensor.device(), "! (argument ", argument.name(), " of ",
                  schema.name(), ")");
      return tensor;
    });
  }
  return common.value_or(kType);
}

bool is_generator(const c10::Argument& argument) {
  return *argument.type() == *c10::OptionalType::create(c10::GeneratorType::get());
}

// Whether the host needs values to know the result, as for item() and nonzero().
bool needs_values(const c10::OperatorHandle& op, const torch::jit::Stack& arguments) {
  if (op.schema().name() != "aten::index")
    return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  bool has_mask = false;
  map_tensors(arguments[1],
              [&](const at::Tensor& index) { return has_mask = has_mask || index.dtype() == at::kBool, index; });
  return has_mask;
}

at::Tensor zeros_laid_out_like(const at::Tensor& tensor) {
  at::Tensor zeros = at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  if (zeros.numel() > 0) std::memset(zeros.mutable_data_ptr(), 0, zeros.storage().nbytes());
  return zeros;
}

// One call of an operator on the CPU, with `stand_in` of each of the device's tensors.
struct CpuCall {
  CpuCall(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments,
          at::Tensor (*stand_in)(const at::Tensor&), const at::Generator& generator) {
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].isDevice()) {
        stack.emplace_back(c10::Device(at::kCPU));
      } else if (is_generator(schema.arguments()[i])) {
        stack.emplace_back(generator);
      } else {
        stack.push_back(map_tensors(arguments[i], [&](const at::Tensor& tensor) {
          return tensor.is_cpu() ? tensor.clone() : operands.emplace_back(stand_in(tensor));
        }));
      }
    }
  }

  void run(const c10::OperatorHandle& op, bool in_inference_mode) {
    const c10::InferenceMode mode(in_inference_mode);
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    op.redispatchBoxed(kCpuKeys, &stack);
  }

  torch::jit::Stack stack;
  std::vector<at::Tensor> operands;
};

std::vector<at::Tensor> tensors_in(const torch::jit::Stack& values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values)
    map_tensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

// Shapes the device's operands and results as `call` has left its own, and queues whatever `fill` returns as the
// values.
template <class Fill>
void deliver(const CpuCall& call, const std::vector<at::Tensor>& operands, torch::jit::Stack* stack, const Fill& fill) {
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const at::Tensor& shaped = call.operands[i];  // a kernel may resize its `out` argument
    if (shaped.sizes() != operands[i].sizes())
      operands[i].resize_(shaped.sizes()).as_strided_(shaped.sizes(), shaped.strides());
  }
  std::vector<at::Tensor> new_results;
  for (const c10::IValue& value : call.stack) {
    stack->push_back(map_tensors(value, [&](const at::Tensor& result) {
      const auto operand =
          std::ranges::find_if(call.operands, [&](const at::Tensor& each) { return each.is_same(result); });
      if (operand != call.operands.end()) return new_results.emplace_back(), operands[operand - call.operands.begin()];
      const auto options = result.options().device(kType);
      const at::Tensor fresh = result.is_non_overlapping_and_dense()
                                   ? at::empty_strided(result.sizes(), result.strides(), options)
                                   : at::empty(result.sizes(), options);
      return new_results.push_back(cpu_alias(fresh)), fresh;
    }));
  }
  fill([new_results](const CpuCall& done) {
    const c10::InferenceMode writable;
    const std::vector<at::Tensor> values = tensors_in(done.stack);
    for (std::size_t i = 0; i < new_results.size(); ++i) {
      if (new_results[i].defined()) new_results[i].copy_(values.at(i));
    }
  });
}

// The kernel of every operator that computes. A rehearsal on zeros gives the host the shapes at once, and the stream
// computes the values when it gets there.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const torch::jit::Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const c10::DeviceGuard device_guard(common_device(schema, arguments));
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const bool inference = c10::InferenceMode::is_enabled();
  std::vector<at::Tensor> operands = tensors_in(arguments);
  std::erase_if(operands, [](const at::Tensor& tensor) { return tensor.is_cpu(); });

  at::Generator generator;
  if (const auto index = schema.argumentIndexWithName("generator"))
    generator = cpu_generator(arguments[*index].toOptional<at::Generator>());
  const at::Generator before_rehearsal = generator.defined() ? generator.clone() : generator;
  TORCH_CHECK(!is_capturing() || !generator.defined() || generator == cpu_generator({}),
              "hostdev captures draws only from its default generator");
  std::optional<CpuCall> rehearsal;
  try {
    if (!needs_values(op, arguments))
      rehearsal.emplace(schema, arguments, zeros_laid_out_like, is_capturing() ? before_rehearsal : generator)
          .run(op, inference);
  } catch (const std::exception&) {
    rehearsal.reset();  // the real values decide whether it is an error
  }

  if (rehearsal) {
    return deliver(*rehearsal, operands, stack, [&](const auto& store_results) {
      const auto queue = [=, call = CpuCall(schema, arguments, cpu_alias, generator)](const at::Generator& draws) {
        launch(current_stream(), [=] {
          CpuCall own = call;
          std::ranges::replace_if(own.stack, &c10::IValue::isGenerator, c10::IValue(draws));
          own.run(op, inference);
          store_results(own);
        });
      };
      if (!is_capturing() || !generator.defined()) return queue(before_rehearsal);
      at_each_replay([=, advance = CpuCall(schema, arguments, zeros_laid_out_like, generator)] {
        queue(generator.clone());
        CpuCall(advance).run(op, inference);
      });
    });
  }
  synchronise(current_stream());
  CpuCall call(schema, arguments, cpu_alias, generator);
  call.run(op, inference);
  deliver(call, operands, stack, [&](const auto& store_results) {
    store_results(call);
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (call.operands[i].const_data_ptr() != operands[i].const_data_ptr())
        cpu_alias(operands[i]).copy_(call.operands[i]);
    }
  });
}

// The kernel of operators whose CPU code only edits metadata or calls other operators, and so suits any device.
void run_in_place(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const c10::DeviceGuard guard(common_device(op.schema(), arguments));
  if (op.schema().name() == "aten::resize_") {  // which copies on the host, if it has to grow
    const at::Tensor& self = arguments[0].toTensor();
    const bool grows = self.numel() > 0 && c10::multiply_integers(arguments[1].toIntVector()) > self.numel();
    if (grows) synchronise(current_stream(), /*counts=*/false);
  }
  op.redispatchBoxed(kCpuKeys, stack);
}

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                 std::optional<at::Device> device, std::optional<bool> /*pin*/,
                 std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, c10::GetAllocator(kType), kDeviceKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                         std::optional<bool> /*pin*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, c10::GetAllocator(kType), kDeviceKeys,
                                           c10::dtype_or_default(dtype));
}

// As on CUDA, the host gets away without waiting only if it asks to, and a copy to it only if its memory is pinned.
at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const at::Tensor& on_host = from.is_cpu() ? from : to;
  const bool is_pageable = on_host.is_cpu() && !is_pinned(on_host.storage().data());
  const bool crosses_devices = !on_host.is_cpu() && from.device() != to.device();
  if (crosses_devices) synchronise(current_stream(from.device().index()), /*counts=*/false);

  const c10::Stream stream = current_stream((to.is_cpu() ? from : to).device().index());
  launch(stream, [source = from.is_cpu() && is_pageable ? from.clone() : cpu_alias(from), target = cpu_alias(to)] {
    const c10::InferenceMode writable;
    const at::AutoDispatchBelowADInplaceOrView no_version;
    target.copy_(source);
  });
  const bool host_waits = on_host.is_cpu() && (!non_blocking || (is_pageable && to.is_cpu()));
  if (host_waits || crosses_devices) synchronise(stream, /*counts=*/host_waits);
  return to;
}

at::Tensor& set_empty(at::Tensor& self) { return self.set_(at::empty({0}, self.options())); }

// Lets set_data, and so Module::to, move a tensor between this device and the CPU.
bool has_compatible_shallow_copy_type(const at::Tensor& /*self*/, const at::Tensor& /*from*/) { return true; }

// Never destroyed: that would unregister its kernels while static tensors may still need them.
torch::Library& library(const char* name_space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

void register_operators() {
  using torch::CppFunction;
  library("_", c10::DispatchKey::PrivateUse1).fallback(CppFunction::makeFromBoxedFunction<&run_on_cpu>());

  torch::Library& aten = library("aten", c10::DispatchKey::PrivateUse1);
  aten.impl("empty.memory_format", &empty);
  aten.impl("empty_strided", &empty_strided);
  aten.impl("_copy_from", &copy_from);
  aten.impl("set_", &set_empty);
  for (const char* name :
       {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_", "is_set_to",
        "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor", "native_dropout"}) {
    aten.impl(name, CppFunction::makeFromBoxedFunction<&run_in_place>());
  }
  // These have default kernels, which would come before the fallback, and which throw or round differently.
  for (const char* name : {"convolution", "_convolution", "convolution_backward", "native_layer_norm"}) {
    aten.impl(name, CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }

  for (const auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1}) {
    library("aten", key).impl("_has_compatible_shallow_copy_type", &has_compatible_shallow_copy_type);
  }
}

void register_autocast() {
  library("_", c10::DispatchKey::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());

  using namespace at::autocast;  // NOLINT(google-build-using-namespace): LibTorch's macro needs it, and the name m.
  torch::Library& m = library("aten", c10::DispatchKey::AutocastPrivateUse1);
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(mm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(bmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(convolution, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(layer_norm, fp32)
  KERNEL_PRIVATEUSEONE(mse_loss, fp32)
  KERNEL_PRIVATEUSEONE(nll_loss, fp32)
}

}  // namespace

void register_kernels() {
  register_operators();
  register_autocast();
}

}  // namespace heddle::testing::host_device
