#include "step/compile/job_view.h"

#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <array>

#include "compat/dispatch_keys.h"
#include "compat/released_storage.h"
#include "compat/tensor.h"
#include "precision/default_dtype.h"
#include "step/compile/gradients.h"

namespace heddle::compile {
namespace {

/// In one call, since each costs more than its few bytes.
template <class... Parts>
void append_bytes(std::string& key, const Parts&... parts) {
  // NOLINTBEGIN(bugprone-sizeof-expression): addresses are meant
  std::array<char, (sizeof(Parts) + ...)> bytes = {};
  char* next = bytes.data();
  ((next = std::copy_n(reinterpret_cast<const char*>(&parts), sizeof(parts), next)), ...);
  // NOLINTEND(bugprone-sizeof-expression)
  key.append(bytes.data(), bytes.size());
}

void append_tensor(std::string& key, const at::Tensor& tensor) {
  append_bytes(key, tensor.scalar_type(), tensor.device(), tensor.dim(), tensor.requires_grad(), tensor.is_leaf(),
               tensor.is_conj(), tensor.is_neg());
  for (const c10::IntArrayRef numbers : {tensor.sizes(), tensor.strides()})
    key.append(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(std::int64_t));
}

void append_modes(std::string& key, c10::Device device) {
  append_bytes(key, at::GradMode::is_enabled(), c10::InferenceMode::is_enabled(),
               c10::get_default_dtype_as_scalartype(), thread_default_dtype().value_or(c10::ScalarType::Undefined));
  for (const c10::DeviceType type : {c10::kCPU, device.type()}) {
    const bool casts = at::autocast::is_autocast_enabled(type);
    append_bytes(key, casts ? at::autocast::get_autocast_dtype(type) : c10::ScalarType::Undefined);
  }
}

}  // namespace

JobView::JobView(detail::Runtime& job)
    : job_(job), buckets_(job.models.live_buckets()), modules_(job.models.modules()) {
  for (const auto& bucket : buckets_) {
    for (Parameter& parameter : bucket->parameters()) parameters_.push_back(&parameter);
  }
}

JobView::Flags JobView::flags() const {
  Flags flags;
  for (const auto& module : modules_) flags.push_back(module->is_training());
  for (const Parameter* parameter : parameters_) flags.push_back(parameter->tensor.requires_grad());
  return flags;
}

void JobView::set_flags(const Flags& flags) const {
  auto flag = flags.begin();
  // `train` reaches a module's children, which come after it.
  for (const auto& module : modules_) {
    if (const bool on = *flag++; module->is_training() != on) module->train(on);
  }
  for (const Parameter* parameter : parameters_) {
    if (const bool on = *flag++; parameter->tensor.requires_grad() != on) parameter->tensor.requires_grad_(on);
  }
}

void JobView::append_key(std::span<const at::Tensor> arguments, std::string& key) const {
  for (const at::Tensor& argument : arguments) append_tensor(key, argument);
  append_modes(key, job_.device);
  job_.row_gatherer.append_key(key);
  append_bytes(key, modules_.size(), parameters_.size());
  for (const auto& module : modules_) key.push_back(module->is_training() ? 1 : 0);
  for (const Parameter* parameter : parameters_) {
    const at::Tensor& tensor = parameter->tensor;
    const at::Tensor& gradient = tensor.grad();
    append_bytes(key, parameter->number, storage_of(tensor), tensor.requires_grad(), gradient.defined(),
                 gradient.defined() && is_unreadable(gradient));
  }
  for (const auto& entry : job_.verdict.optimizers()) {
    append_bytes(key, entry->number, entry->optimizer);
    for (const auto& group : entry->optimizer->param_groups()) {
      append_bytes(key, group.params().size());
      for (const at::Tensor& tensor : group.params()) append_bytes(key, identity_of(tensor));
    }
  }
}

}  // namespace heddle::compile
