#include "parallel/sync_batch_norm.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <mutex>
#include <utility>

#include "compat/dispatch.h"
#include "compat/operators.h"
#include "parallel/tensor/exchange.h"

namespace heddle {
namespace {

thread_local std::shared_ptr<Group> thread_group;

struct Statistics {
  at::Tensor mean;
  at::Tensor variance;
  at::Tensor count;
};

/// Made of operators that autograd knows, so that gradients of any order cross the ranks by themselves.
Statistics statistics_of(const at::Tensor& values, const std::shared_ptr<Group>& group) {
  std::vector<std::int64_t> dims = {0};
  for (std::int64_t dim = 2; dim < values.dim(); ++dim) dims.push_back(dim);
  const auto count = static_cast<double>(values.numel() / values.size(1));  // NOLINT(bugprone-integer-division)
  const auto [variance, mean] =
      count > 0 ? at::var_mean(values, dims, /*unbiased=*/false) : std::tuple(values.sum(dims), values.sum(dims));
  // The variance is a small difference of large sums where the mean is far from zero.
  const c10::ScalarType wide = values.is_mps() ? at::kFloat : at::kDouble;
  const at::Tensor own_mean = mean.to(wide);
  const at::Tensor own = at::stack({own_mean, variance.to(wide) + own_mean.square(), at::ones_like(own_mean)}) * count;
  const std::vector<at::Tensor> sums = fan_out(sum_parts(own, group), group).unbind();
  const at::Tensor total = sums[2].detach();
  const at::Tensor all_mean = sums[0] / total;
  return {all_mean, ((sums[1] / total) - all_mean.square()).clamp_min(0), total};
}

void move_towards(const c10::IValue& running, const at::Tensor& value, double momentum) {
  if (!running.isTensor() || !running.toTensor().defined()) return;
  const at::Tensor data = running.toTensor().variable_data();
  data.lerp_(value.detach().to(data.scalar_type()), momentum);
}

/// The arguments are: input, weight, bias, running_mean, running_var, training, momentum, eps and cudnn_enabled.
void batch_norm(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  const at::Tensor input = arguments[0].toTensor();
  if (!thread_group || !arguments[5].toBool() || input.dim() < 2) return redispatch_below(kForwardKey, op, keys, stack);

  const at::Tensor values = input.to(c10::promoteTypes(input.scalar_type(), at::kFloat));
  const auto [mean, variance, count] = statistics_of(values, thread_group);
  move_towards(arguments[3], mean, arguments[6].toDouble());
  move_towards(arguments[4], variance.detach() * count / (count - 1).clamp_min(1), arguments[6].toDouble());

  const auto is_given = [&](std::size_t index) {
    return arguments[index].isTensor() && arguments[index].toTensor().defined();
  };
  at::Tensor scale = (variance + arguments[7].toDouble()).rsqrt();
  if (is_given(1)) scale = scale * arguments[1].toTensor();
  const at::Tensor shift = is_given(2) ? arguments[2].toTensor() - (mean * scale) : -mean * scale;
  std::vector<std::int64_t> per_channel(input.dim() - 1, 1);
  per_channel[0] = -1;
  const auto spread = [&](const at::Tensor& channels) { return channels.to(values.scalar_type()).view(per_channel); };
  const at::Tensor output = (values * spread(scale)).add_(spread(shift)).to(input.scalar_type());
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(output);
}

/// It calls batch norm, but is per sample.
void instance_norm(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto restore = c10::make_scope_exit([group = std::exchange(thread_group, nullptr)] { thread_group = group; });
  redispatch_below(kForwardKey, op, keys, stack);
}

}  // namespace

std::shared_ptr<Group> exchange_batch_norm_group(std::shared_ptr<Group> group) {
  static std::once_flag registered;
  if (group) {
    std::call_once(registered, [] {
      intercept_operators<&batch_norm>(kForwardKey, is_batch_norm);
      intercept_operators<&instance_norm>(kForwardKey, is_instance_norm);
    });
    set_thread_key(kForwardKey, true);
  }
  return std::exchange(thread_group, std::move(group));
}

const std::shared_ptr<Group>& batch_norm_group() { return thread_group; }

}  // namespace heddle
