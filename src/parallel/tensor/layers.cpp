#include <heddle/error.h>
#include <heddle/nn/tensor_parallel.h>
#include <torch/nn/modules/linear.h>

#include "base/describe.h"
#include "base/text.h"
#include "parallel/tensor/exchange.h"

namespace heddle {

void detail::TensorParallelLayer::register_linear(std::int64_t in_features, std::int64_t out_features, bool with_bias) {
  const torch::nn::Linear plain(torch::nn::LinearOptions(in_features, out_features).bias(with_bias));
  weight = register_parameter("weight", plain->weight);
  if (with_bias) bias = register_parameter("bias", plain->bias);
}

namespace nn {

ColumnParallelLinearImpl::ColumnParallelLinearImpl(std::int64_t in_features, std::int64_t out_features,
                                                   ColumnParallelOptions options)
    : TensorParallelLayer("heddle::nn::ColumnParallelLinear", 0, out_features), gather_output_(options.gather_output) {
  register_linear(in_features, out_features, options.bias);
}

torch::Tensor ColumnParallelLinearImpl::forward(const torch::Tensor& input) {
  if (!group_) return torch::linear(input, weight, bias);
  torch::Tensor part = torch::linear(fan_out(input, group_), weight, bias);
  if (!gather_output_) return part;
  // A sum of zero-padded parts, which need not be of one size.
  return sum_parts(torch::constant_pad_nd(part, {start_, size_ - start_ - part.size(-1)}), group_);
}

RowParallelLinearImpl::RowParallelLinearImpl(std::int64_t in_features, std::int64_t out_features,
                                             RowParallelOptions options)
    : TensorParallelLayer("heddle::nn::RowParallelLinear", 1, in_features) {
  register_linear(in_features, out_features, options.bias);
}

torch::Tensor RowParallelLinearImpl::forward(const torch::Tensor& input) {
  if (!group_) return torch::linear(input, weight, bias);
  const std::int64_t own = weight.size(1);
  if (input.dim() == 0 || (input.size(-1) != own && input.size(-1) != size_)) {
    throw UsageError(concat("[RowParallelLinear] The input ", describe(input), " must end in this rank's ", own,
                            " features, or in all ", size_, "."));
  }
  const torch::Tensor part = input.size(-1) == own ? input : fan_out(input, group_).narrow(-1, start_, own);
  const torch::Tensor sum = sum_parts(torch::linear(part, weight), group_);
  return bias.defined() ? sum + bias.to(sum.scalar_type()) : sum;
}

VocabParallelEmbeddingImpl::VocabParallelEmbeddingImpl(std::int64_t num_embeddings, std::int64_t embedding_dim)
    : TensorParallelLayer("heddle::nn::VocabParallelEmbedding", 0, num_embeddings) {
  weight = register_parameter("weight", torch::randn({num_embeddings, embedding_dim}));
}

torch::Tensor VocabParallelEmbeddingImpl::forward(const torch::Tensor& ids) {
  if (!group_) return torch::embedding(weight, ids);
  // An id outside the vocabulary counts as every rank's, so that each fails on it as the plain layer would.
  const torch::Tensor elsewhere = ((ids >= 0) & (ids < start_)) | ((ids >= start_ + weight.size(0)) & (ids < size_));
  const torch::Tensor rows = torch::embedding(weight, (ids - start_).masked_fill(elsewhere, 0));
  return sum_parts(rows.masked_fill(elsewhere.unsqueeze(-1), 0), group_);
}

}  // namespace nn
}  // namespace heddle
