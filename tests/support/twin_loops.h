#pragma once

#include <functional>

#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

namespace heddle::testing {

/// `make_mlp` trained twice: through Heddle on this rank's rows, and by plain LibTorch on the joined batch.
struct TwinLoops {
  /// Sees the output of each of the model's five layers.
  using Visitor = std::function<void(int layer, const torch::Tensor& output)>;

  explicit TwinLoops(const Options& options = job_options(), const ModuleOptions& buckets = kSmallBuckets)
      : fabric(launch(options)), model(fabric.setup(make_mlp(), buckets)) {}

  /// With momentum, a step that is dropped, repeated or taken on zero gradients shows in the weights.
  static torch::optim::SGD sgd(const std::vector<torch::Tensor>& parameters) {
    return torch::optim::SGD(parameters, torch::optim::SGDOptions(0.1).momentum(0.9));
  }

  [[nodiscard]] torch::Tensor forward(const torch::Tensor& input, const Visitor& visit = {}) const {
    return model.call([&](torch::nn::SequentialImpl& layers) {
      torch::Tensor x = input;
      int index = 0;
      for (auto& layer : layers) {
        x = layer.forward(x);
        if (visit) visit(index++, x);
      }
      return x;
    });
  }

  [[nodiscard]] torch::Tensor loss(int step, const Visitor& visit = {}, std::int64_t rows_per_rank = 4) const {
    const Batch own = own_rows(fabric, joined_batch(fabric, step, rows_per_rank));
    return torch::nn::functional::cross_entropy(forward(own.data, visit), own.target);
  }

  void plain_step(int step, std::int64_t rows_per_rank = 4) {
    plain_optimizer.zero_grad();
    loss_of(plain, joined_batch(fabric, step, rows_per_rank)).backward();
    plain_optimizer.step();
  }

  /// One step of both loops.
  void take_step(int step, const Visitor& visit = {}, std::int64_t rows_per_rank = 4) {
    optimizer.zero_grad();
    fabric.backward(loss(step, visit, rows_per_rank));
    optimizer.step();
    plain_step(step, rows_per_rank);
  }

  void take_steps(int first, int count) {
    for (int step = first; step < first + count; ++step) take_step(step);
  }

  /// Collective.
  [[nodiscard]] ::testing::AssertionResult weights_match() {
    return all_near(weights_of(fabric, model), plain->parameters());
  }

  [[nodiscard]] bool is_last_rank() const { return fabric.global_rank() == fabric.world_size() - 1; }

  Fabric fabric;
  Module<torch::nn::SequentialImpl> model;
  Optimizer<torch::optim::SGD> optimizer = fabric.setup(sgd(model->parameters()));
  torch::nn::Sequential plain = make_mlp();
  torch::optim::SGD plain_optimizer = sgd(plain->parameters());
};

}  // namespace heddle::testing
