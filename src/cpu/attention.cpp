// For short sequences, LibTorch's backward pass of attention makes five tiny products for each block of 32 queries,
// and in 16 bits each is a call to oneDNN. Heddle's kernel takes its place, in fp32.

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_ops.h>

#include "compat/tensor.h"
#include "cpu/attention_kernel.h"
#include "cpu/kernels.h"
#include "cpu/reroute.h"

namespace heddle {
namespace {

// From here on LibTorch takes larger blocks, for which a CPU's own bf16 instructions pay.
constexpr std::int64_t kLongSequence = 192;

/// Each of the inputs is [batch, heads, positions, features].
std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor>> attention_backward(
    const at::Tensor& gradient, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const at::Tensor& output, const at::Tensor& log_sums, double dropout, bool is_causal,
    const std::optional<at::Tensor>& mask, std::optional<double> scale) {
  const c10::ScalarType dtype = query.scalar_type();
  const auto shape = Attention::of(query.sizes(), key.sizes(), value.sizes(), is_causal, scale);
  if (!shape || dropout != 0 || gradient.sizes() != query.sizes() || output.sizes() != query.sizes() ||
      log_sums.sizes() != query.sizes().slice(0, 3) ||
      (dtype != at::kFloat && (dtype != at::kBFloat16 || std::max(shape->queries, shape->keys) >= kLongSequence))) {
    return std::nullopt;
  }
  const auto floats = [](const at::Tensor& tensor) { return tensor.to(at::kFloat); };
  // By position, as LibTorch lays them out.
  const auto gradient_for = [](const at::Tensor& input) {
    return empty_on_cpu({input.size(0), input.size(2), input.size(1), input.size(3)}, at::kFloat).transpose(1, 2);
  };
  const std::array<at::Tensor, Attention::kArrays> tensors = {
      floats(query),
      floats(key),
      floats(value),
      is_given(mask) ? floats(*mask).expand({shape->samples, shape->heads, shape->queries, shape->keys}) : at::Tensor(),
      floats(log_sums).unsqueeze(3),
      floats(output),
      floats(gradient),
      gradient_for(query),
      gradient_for(key),
      gradient_for(value)};
  Attention::Arrays arrays;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined()) continue;
    arrays[i].data = const_cast<float*>(tensors[i].const_data_ptr<float>());
    std::ranges::copy(tensors[i].strides(), arrays[i].strides.begin());
  }
  shape->backward(arrays);
  return std::tuple(tensors[Attention::kOfQuery].to(dtype), tensors[Attention::kOfKey].to(dtype),
                    tensors[Attention::kOfValue].to(dtype));
}

}  // namespace

void reroute_attention() {
  reroute<aten_ops::_scaled_dot_product_flash_attention_for_cpu_backward, Tuning::kAttention, &attention_backward>();
}

}  // namespace heddle
