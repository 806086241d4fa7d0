#include "optim/fused.h"

#include <ATen/ATen.h>
#include <c10/util/flat_hash_map.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <algorithm>

#include "compat/known_faults.h"
#include "compat/tensor.h"
#include "cpu/tunings.h"
#include "optim/cpu_adam.h"
#include "optim/step_counts.h"
#include "optim/stock_optimizers.h"

namespace heddle {
namespace {

using Tensors = std::vector<at::Tensor>;

bool suits_fused_kernels(torch::optim::Optimizer& optimizer) {
  return std::ranges::all_of(optimizer.param_groups(), [](const auto& group) {
    return std::ranges::all_of(group.params(), [](const at::Tensor& parameter) {
      return !parameter.grad().defined() ||
             (parameter.is_floating_point() && parameter.is_non_overlapping_and_dense() &&
              parameter.grad().layout() == at::kStrided);
    });
  });
}

/// The kernels walk raw memory, and silently give wrong results if a tensor's layout differs from its
/// parameter's.
at::Tensor laid_out_like(const at::Tensor& parameter, const at::Tensor& tensor, c10::ScalarType dtype) {
  TORCH_CHECK(tensor.sizes() == parameter.sizes(), "[step] A parameter of shape ", parameter.sizes(),
              " has a gradient or optimizer state of shape ", tensor.sizes(), ".");
  const bool same_order =
      tensor.strides() == parameter.strides() || (tensor.is_contiguous() && parameter.is_contiguous());
  if (same_order && !tensor.is_neg() && tensor.scalar_type() == dtype && tensor.device() == parameter.device())
    return tensor;
  return at::empty_like(parameter, dtype).copy_(tensor);
}

const at::Tensor& prepare_moment(const at::Tensor& parameter, at::Tensor& moment, c10::ScalarType dtype) {
  return moment = moment.defined() ? laid_out_like(parameter, moment, dtype) : at::zeros_like(parameter, dtype);
}

/// Calls `update` with runs of a group's parameters that have a gradient and may share a kernel call: one dtype, one
/// `kind`, and no tensor twice. (LibTorch lists a tied parameter once per name, and steps it that often.)
template <class Kind, class Update>
void for_each_run(const Tensors& parameters, const Kind& kind, const Update& update) {
  Tensors run;
  ska::flat_hash_set<TensorId> in_run;
  const auto flush = [&] {
    if (run.empty()) return;
    update(run);
    // The kernels leave versions alone, but autograd needs them to notice a graph that saved the old weights.
    for (const at::Tensor& parameter : run) bump_version(parameter);
    run.clear();
    in_run.clear();
  };
  for (const at::Tensor& parameter : parameters) {
    if (!parameter.grad().defined() || parameter.numel() == 0) continue;
    if (!run.empty() && (in_run.count(identity_of(parameter)) > 0 || parameter.dtype() != run[0].dtype() ||
                         kind(parameter) != kind(run[0]))) {
      flush();
    }
    run.push_back(parameter);
    in_run.insert(identity_of(parameter));
  }
  flush();
}

std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

template <class Options, class State>
void update_adam_in_one_loop(torch::optim::Optimizer& optimizer, const Options& options, const Tensors& parameters) {
  std::vector<AdamArrays> arrays;
  Tensors gradients;
  for (const at::Tensor& parameter : parameters) {
    auto& entry = optimizer.state()[identity_of(parameter)];
    if (!entry) entry = std::make_unique<State>();
    auto& state = static_cast<State&>(*entry);
    const at::Tensor& gradient = gradients.emplace_back(laid_out_like(parameter, parameter.grad(), at::kFloat));
    const at::Tensor& averages = prepare_moment(parameter, state.exp_avg(), at::kFloat);
    const at::Tensor& squares = prepare_moment(parameter, state.exp_avg_sq(), at::kFloat);
    arrays.push_back({parameter.data_ptr<float>(), gradient.const_data_ptr<float>(), averages.data_ptr<float>(),
                      squares.data_ptr<float>(), parameter.numel(), ++state.step()});
  }
  const auto [beta1, beta2] = options.betas();
  update_adam_on_cpu(arrays, {options.lr(), beta1, beta2, options.eps(), options.weight_decay(),
                              std::same_as<Options, torch::optim::AdamWOptions>});
}

template <class Options, class State>
void update_adam(torch::optim::Optimizer& optimizer, const Options& options, const Tensors& parameters,
                 const at::Tensor& skip) {
  if (is_in_use(Tuning::kAdam) && parameters[0].is_cpu() && parameters[0].scalar_type() == at::kFloat &&
      !options.amsgrad() && !skip.defined()) {
    return update_adam_in_one_loop<Options, State>(optimizer, options, parameters);
  }
  // In fp16 the second moment underflows to 0 and the update explodes, so those moments and their arithmetic are fp32.
  const c10::ScalarType dtype = state_dtype(optimizer, parameters[0].scalar_type(), parameters[0].scalar_type());
  Tensors weights, gradients, averages, squares, maxima, steps;  // NOLINT(readability-isolate-declaration)
  std::int64_t previous_step = 0;
  for (const at::Tensor& parameter : parameters) {
    auto& entry = optimizer.state()[identity_of(parameter)];
    if (!entry) entry = std::make_unique<State>();
    if (skip.defined()) steps.push_back(count_attempt<State>(entry, parameter.device()));
    auto& state = static_cast<State&>(*entry);
    weights.push_back(laid_out_like(parameter, parameter, dtype));
    gradients.push_back(laid_out_like(parameter, parameter.grad(), dtype));
    averages.push_back(prepare_moment(parameter, state.exp_avg(), dtype));
    squares.push_back(prepare_moment(parameter, state.exp_avg_sq(), dtype));
    if (options.amsgrad()) maxima.push_back(prepare_moment(parameter, state.max_exp_avg_sq(), dtype));
    if (skip.defined()) continue;
    ++state.step();
    steps.push_back(std::exchange(previous_step, state.step()) == state.step()
                        ? steps.back()
                        : at::scalar_tensor(state.step(), parameter.options().dtype(at::kFloat)));
  }
  if (skip.defined()) at::_foreach_add_(steps, 1 - skip);  // a skipped step does not count
  const auto kernel = [](const auto&... arguments) {
    if constexpr (std::same_as<Options, torch::optim::AdamWOptions>) {
      at::_fused_adamw_(arguments...);
    } else {
      at::_fused_adam_(arguments...);
    }
  };
  const auto [beta1, beta2] = options.betas();
  kernel(weights, gradients, averages, squares, maxima, steps, options.lr(), beta1, beta2, options.weight_decay(),
         options.eps(), options.amsgrad(), /*maximize=*/false, std::optional<at::Tensor>(), if_defined(skip));
  if (dtype != parameters[0].scalar_type()) at::_foreach_copy_(parameters, weights);
}

template <class Options, class State>
bool step_adam(torch::optim::Optimizer& optimizer, const at::Tensor& skip) {
  if (!suits_fused_kernels(optimizer)) return false;
  if (!skip.defined()) settle_step_counts(optimizer);
  for (auto& group : optimizer.param_groups()) {
    // fp16 goes one at a time, which bounds the fp32 copies.
    const auto kind = [](const at::Tensor& p) { return p.scalar_type() == at::kHalf ? identity_of(p) : nullptr; };
    for_each_run(group.params(), kind, [&](const Tensors& run) {
      update_adam<Options, State>(optimizer, static_cast<const Options&>(group.options()), run, skip);
    });
  }
  return true;
}

void update_sgd(torch::optim::Optimizer& optimizer, const torch::optim::SGDOptions& options, const Tensors& parameters,
                const at::Tensor& skip) {
  // A skipped first step leaves zeros, which are as good as no momentum only without dampening.
  const bool is_new = optimizer.state().count(identity_of(parameters[0])) == 0;
  if (skip.defined() && is_new && options.momentum() != 0 && options.dampening() != 0 && skip.item<float>() != 0)
    return;
  const c10::ScalarType dtype = parameters[0].scalar_type();
  Tensors gradients;
  Tensors momenta;
  bool is_first_step = false;
  for (const at::Tensor& parameter : parameters) {
    gradients.push_back(laid_out_like(parameter, parameter.grad(), dtype));
    if (options.momentum() == 0) continue;
    auto& entry = optimizer.state()[identity_of(parameter)];
    is_first_step = entry == nullptr;
    if (is_first_step) entry = std::make_unique<torch::optim::SGDParamState>();
    at::Tensor& momentum = static_cast<torch::optim::SGDParamState&>(*entry).momentum_buffer();
    momentum = is_first_step ? at::zeros_like(parameter) : laid_out_like(parameter, momentum, dtype);
    momenta.push_back(momentum);
  }
  at::_fused_sgd_(parameters, gradients, momenta, options.weight_decay(), options.momentum(), options.lr(),
                  options.dampening(), options.nesterov(), /*maximize=*/false, is_first_step, /*grad_scale=*/{},
                  if_defined(skip));
}

}  // namespace

bool fused_sgd_step(torch::optim::Optimizer& optimizer, const at::Tensor& skip) {
  if (!suits_fused_kernels(optimizer)) return false;
  const auto has_16_bit_cpu_parameter = [](const auto& group) {
    return std::ranges::any_of(group.params(),
                               [](const at::Tensor& p) { return !p.is_cuda() && p.element_size() == 2; });
  };
  if (kFusedSgdIsWrongIn16Bits && std::ranges::any_of(optimizer.param_groups(), has_16_bit_cpu_parameter)) return false;
  const auto has_state = [&](const at::Tensor& p) { return optimizer.state().count(identity_of(p)) > 0; };
  for (auto& group : optimizer.param_groups()) {
    for_each_run(group.params(), has_state, [&](const Tensors& run) {
      update_sgd(optimizer, static_cast<const torch::optim::SGDOptions&>(group.options()), run, skip);
    });
  }
  return true;
}

bool fused_adam_step(torch::optim::Optimizer& optimizer, const at::Tensor& skip) {
  return step_adam<torch::optim::AdamOptions, torch::optim::AdamParamState>(optimizer, skip);
}

bool fused_adamw_step(torch::optim::Optimizer& optimizer, const at::Tensor& skip) {
  return step_adam<torch::optim::AdamWOptions, torch::optim::AdamWParamState>(optimizer, skip);
}

}  // namespace heddle
