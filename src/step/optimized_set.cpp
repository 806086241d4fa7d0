#include "step/optimized_set.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <heddle/error.h>

#include <algorithm>
#include <unordered_set>

#include "base/describe.h"
#include "base/text.h"
#include "compat/tensor.h"
#include "precision/loss_scaler.h"

namespace heddle {

bool OptimizedSet::refresh(const torch::optim::Optimizer& optimizer) {
  const auto& groups = optimizer.param_groups();
  if (groups.size() == 1) return refresh(groups[0].params());
  std::vector<at::Tensor> tensors;
  for (const auto& group : groups) tensors.insert(tensors.end(), group.params().begin(), group.params().end());
  return refresh(tensors);
}

bool OptimizedSet::refresh(std::span<const at::Tensor> tensors) {
  if (std::ranges::equal(tensors, listed_, {}, identity_of)) return false;
  std::vector<TensorId> listed;
  std::vector<std::shared_ptr<Parameter>> parameters;
  std::unordered_set<const Parameter*> seen;
  for (const at::Tensor& tensor : tensors) {
    auto parameter = models_.find(tensor);
    if (!parameter) {
      throw UsageError(concat("[setup] Optimizer parameter ", listed.size(), " (", describe(tensor), ") belongs to no ",
                              "model passed to setup(). Set up the model first, then its optimizer. A lone learnable ",
                              "tensor needs a module that registers it."));
    }
    if (seen.insert(parameter.get()).second) parameters.push_back(std::move(parameter));
    listed.push_back(identity_of(tensor));
  }
  parameters_ = std::move(parameters);
  listed_ = std::move(listed);
  return true;
}

void OptimizedSet::require_synced(const char* caller) const {
  for (const auto& parameter : parameters_) {
    if (parameter->unsynced && parameter->tensor.grad().defined()) {
      throw UsageError(concat("[", caller, "] The gradient of \"", parameter->name, "\" was accumulated with ",
                              "{.sync = false} and never synced, so ranks would drift apart. Sync the last backward ",
                              "pass before each step."));
    }
  }
}

at::Tensor OptimizedSet::local_gradient(const Parameter& parameter) const {
  at::Tensor& gradient = parameter.tensor.mutable_grad();
  // Autograd may leave a lazy conjugate or negation, which the kernels that work on lists cannot write to.
  if (gradient.is_conj() || gradient.is_neg()) gradient = gradient.resolve_conj().resolve_neg();
  return gradient.defined() && models_.sharding().shards_gradients() ? parameter.bucket->gradients->own_part(parameter)
                                                                     : gradient;
}

at::Tensor OptimizedSet::find_overflow(bool agreed) const {
  std::vector<at::Tensor> gradients;
  for (const auto& parameter : parameters_) {
    at::Tensor gradient = local_gradient(*parameter);
    if (gradient.defined() && gradient.numel() > 0) gradients.push_back(std::move(gradient));
  }
  at::Tensor found =
      find_non_finite(gradients, gradients.empty() ? device_ : gradients[0].device()).to(gradient_device());
  const Mesh& mesh = models_.mesh();
  Group& holders = models_.sharding().shards_gradients() ? *mesh.world : *mesh.tensor;
  if (!agreed || &holders != mesh.data.get()) holders.agree({"a check of the gradients for overflow"});
  holders.all_reduce(found, Reduce::kMax);
  return found;
}

at::Tensor OptimizedSet::gradients_remain() const {
  std::vector<at::Tensor> gradients;
  for (const auto& parameter : parameters_) {
    const at::Tensor& gradient = parameter->tensor.grad();
    if (!gradient.defined()) continue;
    const std::optional<bool> zeroed = parameter->bucket->gradients->was_zeroed(*parameter);
    if (zeroed == false) return at::scalar_tensor(true, at::kBool);
    if (zeroed) continue;
    at::Tensor values = gradient.is_sparse() ? gradient._values() : gradient;
    if (values.numel() > 0) gradients.push_back(std::move(values));
  }
  if (gradients.empty()) return at::scalar_tensor(false, at::kBool);
  const at::NoGradGuard no_grad;
  return (at::stack(at::_foreach_norm(gradients, 1)) != 0).any();  // a NaN is not 0 either
}

std::uint64_t OptimizedSet::gradient_versions() const {
  std::uint64_t sum = 0;
  for (const auto& parameter : parameters_) {
    if (parameter->tensor.grad().defined()) sum += version_of(parameter->tensor.grad()) + 1;
  }
  return sum;
}

}  // namespace heddle
