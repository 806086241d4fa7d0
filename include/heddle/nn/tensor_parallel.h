#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <memory>

namespace heddle {
namespace detail {

class Group;

/// A layer that is built whole, with the weights of its `torch::nn` namesake, and that `Fabric::setup` divides among
/// the `Options::tensor_parallel` ranks of a group. Until then, and in a group of one, it is the plain layer.
class TensorParallelLayer : public torch::nn::Module {
 public:
  torch::Tensor weight;
  /// Undefined if the layer has none.
  torch::Tensor bias;

 protected:
  TensorParallelLayer(std::string name, std::int64_t weight_dim, std::int64_t size)
      : Module(std::move(name)), weight_dim_(weight_dim), size_(size) {}

  void register_linear(std::int64_t in_features, std::int64_t out_features, bool with_bias);

  std::int64_t weight_dim_;  // the one that is divided
  std::int64_t size_;        // of that dimension, whole
  std::int64_t start_ = 0;   // of this rank's part
  std::shared_ptr<Group> group_;

 private:
  friend struct TensorParallelAccess;
};

}  // namespace detail

namespace nn {

struct ColumnParallelOptions {
  bool bias = true;
  /// On returns all output features on every rank. Off returns this rank's part, which a `RowParallelLinear` takes.
  bool gather_output = false;
};

/// A linear layer whose output features are divided among ranks. After `Fabric::setup`, the `weight` and `bias` of each
/// of these layers are what this rank holds of them.
class ColumnParallelLinearImpl : public detail::TensorParallelLayer {
 public:
  ColumnParallelLinearImpl(std::int64_t in_features, std::int64_t out_features, ColumnParallelOptions options = {});
  torch::Tensor forward(const torch::Tensor& input);

 private:
  bool gather_output_;
};
TORCH_MODULE(ColumnParallelLinear);

struct RowParallelOptions {
  bool bias = true;
};

/// A linear layer whose input features are divided among ranks. It takes this rank's part of them, or all of them,
/// and returns the whole output on every rank.
class RowParallelLinearImpl : public detail::TensorParallelLayer {
 public:
  RowParallelLinearImpl(std::int64_t in_features, std::int64_t out_features, RowParallelOptions options = {});
  torch::Tensor forward(const torch::Tensor& input);
};
TORCH_MODULE(RowParallelLinear);

/// An embedding whose rows are divided among ranks. It returns the whole output on every rank.
class VocabParallelEmbeddingImpl : public detail::TensorParallelLayer {
 public:
  VocabParallelEmbeddingImpl(std::int64_t num_embeddings, std::int64_t embedding_dim);
  torch::Tensor forward(const torch::Tensor& ids);
};
TORCH_MODULE(VocabParallelEmbedding);

}  // namespace nn
}  // namespace heddle
