// For short sequences, LibTorch's backward pass of attention makes five tiny products for each block of 32 queries,
// and in 16 bits each is a call to oneDNN. Here there are five in all, over the whole batch, in fp32.

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_ops.h>

#include <cmath>

#include "cpu/kernels.h"
#include "cpu/products.h"
#include "cpu/reroute.h"

namespace heddle {
namespace {

// From here on LibTorch takes larger blocks, and the scores, which it never keeps whole, outgrow the inputs.
constexpr std::int64_t kLongSequence = 192;

/// Each of the inputs is [batch, heads, positions, features].
std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor>> attention_backward(
    const at::Tensor& gradient, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const at::Tensor& output, const at::Tensor& log_sums, double dropout, bool is_causal,
    const std::optional<at::Tensor>& mask, std::optional<double> given_scale) {
  const c10::ScalarType dtype = query.scalar_type();
  if ((dtype != at::kFloat && dtype != at::kBFloat16) || dropout != 0) return std::nullopt;
  // In fp32 those tiny products are fast, wherever MKL uses the whole CPU.
  if (dtype == at::kFloat && !is_in_use(Tuning::kProducts)) return std::nullopt;
  for (const at::Tensor* each : {&query, &key, &value, &output, &gradient}) {
    if (each->dim() != 4 || each->numel() == 0 || each->size(2) >= kLongSequence ||
        each->sizes().slice(0, 2) != query.sizes().slice(0, 2)) {
      return std::nullopt;
    }
  }
  const double scale = given_scale.value_or(1 / std::sqrt(query.size(3)));
  const at::Tensor queries = query.to(at::kFloat);
  const at::Tensor keys = key.to(at::kFloat);
  const at::Tensor of_output = gradient.to(at::kFloat);

  const at::Tensor weights = multiply_floats(queries, keys.mT()).mul_(scale);
  if (is_given(mask)) weights.add_(*mask);
  weights.sub_(log_sums.unsqueeze(3)).exp_();
  if (is_causal) weights.tril_();
  const at::Tensor of_scores = multiply_floats(of_output, value.to(at::kFloat).mT());
  of_scores.sub_(of_output.mul(output).sum(3, /*keepdim=*/true)).mul_(weights).mul_(scale);
  const auto result = [&](const at::Tensor& left, const at::Tensor& right) {
    const at::Tensor by_position = multiply_floats(left, right).transpose(1, 2);  // as LibTorch lays them out
    return by_position.to(dtype, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous).transpose(1, 2);
  };
  return std::tuple(result(of_scores, keys), result(of_scores.mT(), queries), result(weights.mT(), of_output));
}

}  // namespace

void reroute_attention() {
  reroute<aten_ops::_scaled_dot_product_flash_attention_for_cpu_backward, Tuning::kAttention, &attention_backward>();
}

}  // namespace heddle
