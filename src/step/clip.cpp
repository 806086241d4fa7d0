#include "step/clip.h"

#include <ATen/ATen.h>
#include <heddle/error.h>

#include <algorithm>
#include <cmath>

#include "base/hash.h"
#include "base/text.h"
#include "compat/operator_watch.h"

namespace heddle {
namespace {

void validate(const ClipOptions& options) {
  if (options.max_norm.has_value() == options.max_value.has_value()) {
    throw UsageError("[clip_gradients] Give exactly one limit: {.max_norm = 1.0} or {.max_value = 0.5}.");
  }
  if (!(options.max_norm.value_or(1) > 0 && options.max_value.value_or(1) > 0 && options.norm_type > 0)) {
    throw UsageError("[clip_gradients] max_norm, max_value and norm_type must be greater than 0.");
  }
}

/// A vector with the norm of each.
at::Tensor norms_of(const std::vector<at::Tensor>& values, double order) {
  std::vector<at::Tensor> norms;
  if (std::ranges::all_of(values, [](const at::Tensor& value) { return value.scalar_type() == at::kFloat; })) {
    norms = at::_foreach_norm(values, order);
  } else {
    for (const at::Tensor& value : values) {  // at least fp32, as a norm easily exceeds fp16's range
      const c10::ScalarType dtype = c10::promoteTypes(value.scalar_type(), at::kFloat);
      norms.push_back(at::linalg_vector_norm(value, order, std::nullopt, false, dtype));
    }
  }
  return at::stack(norms);
}

at::Tensor norm_of(const std::vector<at::Tensor>& values, double order, c10::Device device) {
  if (values.empty()) return at::zeros({}, at::TensorOptions(at::kFloat).device(device));
  return at::linalg_vector_norm(norms_of(values, order), order);
}

/// A dense tensor that is the gradient's memory, with each element once.
at::Tensor elements_in(const at::Tensor& gradient) {
  return gradient.is_sparse() ? gradient.copy_(gradient.coalesce())._values() : gradient;
}

/// Combines the norms of what each rank holds. Tensor-parallel ranks all hold the undivided parameters.
at::Tensor global_norm(const OptimizedSet& parameters, const at::Tensor& undivided, const at::Tensor& divided,
                       double order, CallSite site) {
  const Mesh& mesh = parameters.models().mesh();
  const bool is_max = std::isinf(order);
  const c10::Device device = parameters.gradient_device();
  const auto to_power = [&](const at::Tensor& norm) {
    return norm.to(device, device.is_mps() ? at::kFloat : at::kDouble).pow(is_max ? 1 : order);
  };
  const at::Tensor parts = at::stack({to_power(undivided), to_power(divided)});
  const auto combine = [&](Group& group, const at::Tensor& values) {
    group.agree({"clip_gradients", site});
    group.all_reduce(values, is_max ? Reduce::kMax : Reduce::kSum);
  };
  if (parameters.models().sharding().shards_gradients()) combine(*mesh.shard, parts);
  combine(*mesh.tensor, parts[1]);
  const bool is_double =
      std::ranges::any_of(parameters.parameters(), [](const auto& p) { return p->tensor.dtype() == at::kDouble; });
  return (is_max ? parts.max() : parts.sum().pow(1 / order))
      .to(is_double ? at::kDouble : at::kFloat)
      .to(parameters.device());
}

}  // namespace

at::Tensor clip(const OptimizedSet& parameters, const ClipOptions& options, CallSite site) {
  validate(options);
  parameters.require_synced("clip_gradients");
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> values;
  std::vector<at::Tensor> divided;
  std::vector<at::Tensor> clipped;
  for (const auto& parameter : parameters.parameters()) {
    const at::Tensor gradient = parameters.local_gradient(*parameter);
    if (!gradient.defined()) continue;
    const at::Tensor own = elements_in(gradient);
    if (own.numel() > 0) (parameter->divided ? divided : values).push_back(own);
    // A gradient that the program assigned is whole under every strategy, and must stay the same on all ranks.
    const at::Tensor& assigned = parameter->tensor.grad();
    const at::Tensor held = is_marked(assigned) || assigned.is_same(gradient) ? own : elements_in(assigned);
    if (held.numel() > 0) clipped.push_back(held);
  }
  at::Tensor norm = norm_of(values, options.norm_type, parameters.gradient_device());
  if (parameters.models().sharding().shards_gradients() || parameters.models().mesh().tensor->size() > 1) {
    norm = global_norm(parameters, norm, norm_of(divided, options.norm_type, parameters.gradient_device()),
                       options.norm_type, site);
  }
  if (clipped.empty()) return norm;
  if (options.max_norm) {
    at::_foreach_mul_(clipped, (*options.max_norm / (norm + 1e-6)).clamp_max(1.0).to(parameters.gradient_device()));
  } else if (options.max_value) {
    at::_foreach_clamp_min_(clipped, -*options.max_value);
    at::_foreach_clamp_max_(clipped, *options.max_value);
  }
  return norm;
}

at::Tensor run_clip(detail::Runtime& job, const OptimizedSet& parameters, const ClipOptions& options, CallSite site) {
  const auto turn = job.take_turn();
  const TimedPhase timed(job.timeline(), Phase::kOptimizer);
  return clip(parameters, options, site);
}

torch::OrderedDict<std::string, at::Tensor> norms_by_name(const detail::Runtime& job, const torch::nn::Module* model,
                                                          CallSite site) {
  if (model == nullptr) throw UsageError("[gradient_norms] The model is empty: its holder or pointer is null.");
  std::vector<std::string> names;
  std::vector<at::Tensor> tensors;
  for (const auto& item : model->named_parameters()) {
    if (!job.models.find(*item)) {
      throw UsageError(concat("[gradient_norms] Parameter \"", item.key(), "\" belongs to no model that this Fabric ",
                              "has set up. Pass what setup(model) returned."));
    }
    if (!item->grad().defined()) continue;
    names.push_back(item.key());
    tensors.push_back(*item);
  }
  OptimizedSet parameters(job.models, job.device);
  parameters.refresh(tensors);
  parameters.require_synced("gradient_norms");

  const at::NoGradGuard no_grad;
  const c10::Device device = parameters.gradient_device();
  std::vector<at::Tensor> values;
  for (const at::Tensor& tensor : tensors) {
    const Parameter& parameter = *Parameter::of(tensor);
    const at::Tensor own = elements_in(parameters.local_gradient(parameter));
    // Tensor-parallel ranks all hold the undivided parameters, so only the first counts those.
    const bool counts = own.numel() > 0 && (parameter.divided || job.mesh.tensor->rank() == 0);
    values.push_back(counts ? own.to(device) : at::zeros({1}, own.options().device(device)));
  }
  at::Tensor norms = values.empty() ? at::zeros({0}, device) : norms_of(values, 2);
  Group alone;
  Group& shards = job.config.sharding.shards_gradients() ? *job.mesh.shard : alone;
  if (shards.size() > 1 || job.mesh.tensor->size() > 1) {
    const Call call{concat("gradient_norms of ", names.size(), " parameters (", fingerprint(join(names)), ")"), site};
    const at::Tensor squares = norms.to(device.is_mps() ? at::kFloat : at::kDouble).square();
    for (Group* group : {&shards, job.mesh.tensor.get()}) {
      group->agree(call);
      group->all_reduce(squares, Reduce::kSum);
    }
    norms = squares.sqrt().to(norms.scalar_type());
  }
  norms = norms.to(job.device);
  torch::OrderedDict<std::string, at::Tensor> by_name;
  for (std::int64_t i = 0; i < std::ssize(names); ++i) by_name.insert(names[i], norms[i]);
  return by_name;
}

void require_undivided_gradients_agree(const OptimizedSet& parameters) {
  const Mesh& mesh = parameters.models().mesh();
  if (mesh.tensor->size() == 1) return;
  std::vector<at::Tensor> values;
  for (const auto& parameter : parameters.parameters()) {
    const at::Tensor gradient = parameter->divided ? at::Tensor() : parameters.local_gradient(*parameter);
    if (gradient.defined() && gradient.numel() > 0) values.push_back(gradient.to_dense());
  }
  const at::Tensor square = norm_of(values, 2, at::kCPU).cpu().to(at::kDouble).square();
  if (parameters.models().sharding().shards_gradients()) {
    mesh.shard->agree({"optimizer.step"});
    mesh.shard->all_reduce(square, Reduce::kSum);
  }
  const at::Tensor squares = at::empty({mesh.tensor->size()}, at::kDouble);
  mesh.tensor->agree({"optimizer.step"});
  mesh.tensor->all_gather(squares, square);
  if (squares.max().item<double>() > 1.001 * squares.min().item<double>()) {  // some kernels' sums vary in order
    throw UsageError(
        "[step] Tensor-parallel ranks have different gradients for parameters that are not divided, so their copies "
        "would drift apart. Put no other layer with parameters between a column- and a row-parallel one, give a "
        "group's "
        "ranks the same batch, and seed with fabric.seed.");
  }
}

}  // namespace heddle
