#pragma once

#include <heddle/heddle.h>
#include <torch/nn/modules.h>
#include <torch/optim/adam.h>

#include <cmath>
#include <numbers>

#include "common/mlp.h"

/// Two workloads from reinforcement learning. control.py and jax_bench.py have the same ones; change all together.
namespace bench {

constexpr int64_t kObservations = 17;
constexpr int64_t kActions = 6;

inline torch::nn::Sequential small_policy() {
  namespace nn = torch::nn;
  return nn::Sequential(nn::Linear(kObservations, 64), nn::Tanh(), nn::Linear(64, 64), nn::Tanh(),
                        nn::Linear(64, kActions));
}

/// The data is an observation and an action. The target is the next observation, the reward, and whether play goes on.
inline torch::data::Example<> transitions(int64_t count) {
  return {torch::randn({count, kObservations + kActions}), torch::rand({count, kObservations + 2})};
}

struct TwinCriticsImpl : torch::nn::Module {
  std::pair<torch::Tensor, torch::Tensor> forward(const torch::Tensor& x) { return {first(x), second(x)}; }

  std::vector<int64_t> widths = {kObservations + kActions, 256, 256, 1};
  examples::Mlp first = register_module("first", examples::Mlp(widths));
  examples::Mlp second = register_module("second", examples::Mlp(widths));
};
TORCH_MODULE(TwinCritics);

/// Soft actor-critic with a fixed temperature.
class Sac {
 public:
  Sac(heddle::Fabric& fabric, double rate)
      : fabric_(fabric),
        actor_(fabric.setup(examples::Mlp(std::vector<int64_t>{kObservations, 256, 256, 2 * kActions}))),
        critics_(fabric.setup(TwinCritics())),
        targets_(fabric.setup(TwinCritics())),
        for_actor_(fabric.setup(torch::optim::Adam(actor_->parameters(), rate))),
        for_critics_(fabric.setup(torch::optim::Adam(critics_->parameters(), rate))) {
    for (const torch::Tensor& weight : target_weights_) weight.requires_grad_(false);
    move_targets(1);
  }

  torch::Tensor update(const torch::data::Example<>& batch) {
    const auto [first, second] = critics_(batch.data);
    const torch::Tensor goal = goal_of(batch.target);
    torch::Tensor loss = torch::mse_loss(first, goal) + torch::mse_loss(second, goal);
    for_critics_.zero_grad();
    fabric_.backward(loss);
    for_critics_.step();

    for (const torch::Tensor& weight : critic_weights_) weight.requires_grad_(false);
    for_actor_.zero_grad();
    fabric_.backward(-soft_value(critics_, batch.data.narrow(1, 0, kObservations)).mean());
    for_actor_.step();
    for (const torch::Tensor& weight : critic_weights_) weight.requires_grad_(true);

    move_targets(0.005);
    return loss;
  }

  [[nodiscard]] std::vector<torch::Tensor> parameters() const {
    std::vector<torch::Tensor> all = actor_->parameters();
    all.insert(all.end(), critic_weights_.begin(), critic_weights_.end());
    return all;
  }

 private:
  /// Of an action that the actor draws.
  torch::Tensor soft_value(const heddle::Module<TwinCriticsImpl>& critics, const torch::Tensor& observation) {
    const auto halves = actor_(observation).chunk(2, 1);
    const torch::Tensor log_spread = halves[1].clamp(-5, 2);
    const torch::Tensor noise = torch::randn_like(log_spread);
    const torch::Tensor action = (halves[0] + log_spread.exp() * noise).tanh();
    const torch::Tensor log_density =
        -0.5 * noise.square() - log_spread - (std::log(2 * std::numbers::pi) / 2) - (1 + 1e-6 - action.square()).log();
    const auto [first, second] = critics(torch::cat({observation, action}, 1));
    return torch::minimum(first, second) - 0.2 * log_density.sum(1, /*keepdim=*/true);
  }

  torch::Tensor goal_of(const torch::Tensor& outcome) {
    const torch::NoGradGuard no_grad;
    const auto parts = outcome.split_with_sizes({kObservations, 1, 1}, 1);
    return parts[1] + 0.99 * parts[2] * soft_value(targets_, parts[0]);
  }

  void move_targets(double fraction) const {
    const torch::NoGradGuard no_grad;
    for (size_t i = 0; i < target_weights_.size(); ++i) target_weights_[i].lerp_(critic_weights_[i], fraction);
  }

  heddle::Fabric& fabric_;
  heddle::Module<examples::MlpImpl> actor_;
  heddle::Module<TwinCriticsImpl> critics_;
  heddle::Module<TwinCriticsImpl> targets_;
  heddle::Optimizer<torch::optim::Adam> for_actor_;
  heddle::Optimizer<torch::optim::Adam> for_critics_;
  std::vector<torch::Tensor> critic_weights_ = critics_->parameters();
  std::vector<torch::Tensor> target_weights_ = targets_->parameters();
};

}  // namespace bench
