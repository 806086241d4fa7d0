#include "step/compile/gradients.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>

#include <utility>

#include "base/text.h"
#include "compat/gradient_hook.h"
#include "compat/operator_watch.h"
#include "compat/released_storage.h"
#include "compat/storage.h"
#include "device/address.h"
#include "parallel/bucket.h"

namespace heddle::compile {
namespace {

at::Tensor copy_laid_out_like(const at::Tensor& parameter, const at::Tensor& gradient) {
  const at::NoGradGuard no_grad;
  return at::empty_like(parameter).copy_(gradient);
}

bool is_laid_out_like(const at::Tensor& parameter, const at::Tensor& gradient) {
  return parameter.is_non_overlapping_and_dense() && graph::Layout::of(parameter, 0).fits(gradient);
}

at::Tensor opaque_for(const at::Tensor& parameter) {
  if (parameter.numel() == 0) return at::empty_like(parameter);
  const c10::DimVector strides(parameter.dim(), 0);
  return tensor_on(at::empty({0}, parameter.options()).storage(), parameter.scalar_type(), parameter.sizes(), strides,
                   0);
}

std::string name_of_call(const char* verb, const Parameter& parameter) {
  return concat(verb, " the gradient of \"", parameter.name, "\" #", parameter.number);
}

}  // namespace

GradientStandIns::GradientStandIns(std::span<Parameter* const> parameters) {
  // All copies are made before any is put in place, as making one may throw.
  for (Parameter* parameter : parameters) {
    const at::Tensor& real = parameter->tensor.grad();
    real_.emplace_back(parameter, !real.defined()       ? at::Tensor()
                                  : is_unreadable(real) ? opaque_for(parameter->tensor)
                                                        : copy_laid_out_like(parameter->tensor, real));
  }
  for (auto& [parameter, gradient] : real_) std::swap(parameter->tensor.mutable_grad(), gradient);
}

GradientStandIns::~GradientStandIns() {
  for (auto& [parameter, gradient] : real_) parameter->tensor.mutable_grad() = std::move(gradient);
}

bool is_unreadable(const at::Tensor& gradient) { return is_marked(gradient) || !is_plain(gradient); }

bool is_opaque(const at::Tensor& stand_in) {
  return stand_in.defined() && is_plain(stand_in) && stand_in.numel() > 0 && stand_in.storage().nbytes() == 0;
}

void note_gradients(std::span<Parameter* const> parameters, graph::Evidence& evidence) {
  for (const Parameter* parameter : parameters) {
    if (!is_opaque(parameter->tensor.grad())) evidence.note(parameter->tensor.grad());
  }
}

void renew_stand_ins(std::span<Parameter* const> parameters, bool sharded, bool from_others) {
  for (const Parameter* parameter : parameters) {
    const at::Tensor& tensor = parameter->tensor;
    at::Tensor& gradient = tensor.mutable_grad();
    if (!gradient.defined() && !(from_others && tensor.requires_grad())) continue;
    const bool has_values = gradient.defined() && !is_opaque(gradient) && !sharded;
    gradient = has_values ? copy_laid_out_like(tensor, gradient) : opaque_for(tensor);
  }
}

graph::Routine read_gradient(Parameter& parameter) {
  const auto read = [&tensor = parameter.tensor](graph::Invocation& call) {
    at::Tensor& gradient = tensor.mutable_grad();
    if (gradient.defined() && !is_laid_out_like(tensor, gradient)) gradient = copy_laid_out_like(tensor, gradient);
    call.results = {gradient};
  };
  return {name_of_call("read", parameter), read, read, /*is_pure=*/true};
}

graph::Routine accumulate_gradient(Parameter& parameter, bool sharded) {
  const auto place = [&parameter] { return parameter.bucket->listener().place_for_gradient(parameter); };
  const auto run = [&parameter, place](graph::Invocation& call) {
    const at::NoGradGuard no_grad;
    at::Tensor& gradient = parameter.tensor.mutable_grad();
    at::Tensor& addend = call.arguments[0];
    if (gradient.defined()) {
      gradient = gradient.is_sparse() ? addend + gradient : gradient.add_(addend);
    } else if (addend.use_count() == 1 && storage_users(addend) == 1 && is_laid_out_like(parameter.tensor, addend)) {
      gradient = addend;
    } else if (at::Tensor in_bucket = place(); in_bucket.defined()) {
      if (device_address_of(in_bucket) != device_address_of(addend)) in_bucket.copy_(addend);
      gradient = std::move(in_bucket);
    } else {
      gradient = copy_laid_out_like(parameter.tensor, addend);
    }
    addend.reset();  // the hook may move the gradient to its bucket, and free it
    parameter.hook->fire();
  };
  const auto stand_in = [&parameter, sharded](graph::Invocation& call) {
    const at::NoGradGuard no_grad;
    at::Tensor& gradient = parameter.tensor.mutable_grad();
    if (sharded || is_opaque(gradient)) {
      gradient = opaque_for(parameter.tensor);
    } else {
      gradient =
          gradient.defined() ? gradient + call.arguments[0] : copy_laid_out_like(parameter.tensor, call.arguments[0]);
    }
  };
  return {.name = name_of_call("add to", parameter),
          .run = run,
          .stand_in = stand_in,
          .can_wait = true,
          .offer_memory = place};
}

graph::Routine assign_gradient(Parameter& parameter) {
  const auto assign = [&parameter](graph::Invocation& call) { parameter.tensor.mutable_grad() = call.arguments[0]; };
  return {name_of_call("assign", parameter), assign, assign};
}

graph::Routine zero_gradient(Parameter& parameter) {
  const auto zero = [&parameter](graph::Invocation& /*call*/) {
    if (parameter.tensor.grad().defined()) parameter.tensor.mutable_grad().zero_();
  };
  return {.name = name_of_call("zero", parameter), .run = zero, .can_repeat = true};
}

graph::Routine reset_gradients(std::vector<Parameter*> parameters) {
  std::string name = "reset the gradients";
  for (const Parameter* parameter : parameters) name += " #" + std::to_string(parameter->number);
  const auto reset = [parameters = std::move(parameters)](graph::Invocation& /*call*/) {
    for (const Parameter* parameter : parameters) parameter->tensor.mutable_grad().reset();
  };
  return {.name = std::move(name), .run = reset, .stand_in = reset, .can_repeat = true};
}

}  // namespace heddle::compile
