#pragma once

#include <heddle/heddle.h>
#include <torch/optim/adam.h>

#include <cmath>
#include <numbers>
#include <utility>
#include <vector>

#include "common/mlp.h"

namespace examples {

/// A policy for the pendulum. It gives the mean of an effort, before that is squashed, and the log of its spread.
inline Mlp make_actor() { return Mlp(std::vector<int64_t>{3, 64, 64, 2}); }

struct Effort {
  torch::Tensor value;
  torch::Tensor log_density;
};

/// From an actor's output.
inline Effort draw_effort(const torch::Tensor& output) {
  const torch::Tensor log_spread = output.narrow(1, 1, 1).clamp(-5, 2);
  const torch::Tensor noise = torch::randn_like(log_spread);
  const torch::Tensor value = (output.narrow(1, 0, 1) + log_spread.exp() * noise).tanh();
  return {value, -0.5 * noise.square() - log_spread - (std::log(2 * std::numbers::pi) / 2) -
                     (1 + 1e-6 - value.square()).log()};
}

struct CriticsImpl : torch::nn::Module {
  std::pair<torch::Tensor, torch::Tensor> forward(const torch::Tensor& observations, const torch::Tensor& efforts) {
    const torch::Tensor both = torch::cat({observations, efforts}, 1);
    return {first(both), second(both)};
  }

  Mlp first = register_module("first", Mlp(std::vector<int64_t>{4, 64, 64, 1}));
  Mlp second = register_module("second", Mlp(std::vector<int64_t>{4, 64, 64, 1}));
};
TORCH_MODULE(Critics);

/// One rank of soft actor-critic (Haarnoja and others, 2018), with a fixed temperature.
class SoftActorCritic {
 public:
  explicit SoftActorCritic(heddle::Fabric& fabric) : fabric_(fabric) {
    for (const torch::Tensor& weight : targets_->parameters()) weight.requires_grad_(false);
    fabric.copy_weights(critics_, targets_);
  }

  /// Takes the rows of a `ReplayBuffer`.
  void update(const torch::Tensor& rows) {
    const auto columns = rows.split_with_sizes({3, 1, 1, 3}, 1);
    const auto [first, second] = critics_(columns[0], columns[1]);
    const torch::Tensor goal = goal_of(columns[2], columns[3]);
    for_critics_.zero_grad();
    fabric_.backward(torch::mse_loss(first, goal) + torch::mse_loss(second, goal));
    for_critics_.step();

    for (const torch::Tensor& weight : critics_->parameters()) weight.requires_grad_(false);
    for_actor_.zero_grad();
    fabric_.backward(-soft_value(critics_, columns[0]).mean());
    for_actor_.step();
    for (const torch::Tensor& weight : critics_->parameters()) weight.requires_grad_(true);

    fabric_.blend_weights(critics_, targets_, kTargetPace);
  }

  /// A plain model on the CPU, with the actor's weights as they are now. Collective.
  [[nodiscard]] Mlp copy_of_actor() const {
    Mlp copy = make_actor();
    fabric_.copy_weights(actor_, copy);
    return copy;
  }

  [[nodiscard]] heddle::State state() {
    return {{"actor", actor_},
            {"critics", critics_},
            {"targets", targets_},
            {"for_actor", for_actor_},
            {"for_critics", for_critics_}};
  }

 private:
  static constexpr double kRate = 2e-3;
  static constexpr double kDiscount = 0.98;
  static constexpr double kRewardScale = 0.1;
  static constexpr double kTemperature = 0.01;
  static constexpr double kTargetPace = 0.01;

  [[nodiscard]] torch::Tensor soft_value(const heddle::Module<CriticsImpl>& critics,
                                         const torch::Tensor& observations) const {
    const Effort effort = draw_effort(actor_(observations));
    const auto [first, second] = critics(observations, effort.value);
    return torch::minimum(first, second) - kTemperature * effort.log_density;
  }

  [[nodiscard]] torch::Tensor goal_of(const torch::Tensor& rewards, const torch::Tensor& next_observations) const {
    const torch::NoGradGuard no_grad;
    return kRewardScale * rewards + kDiscount * soft_value(targets_, next_observations);
  }

  heddle::Fabric& fabric_;
  heddle::Module<MlpImpl> actor_ = fabric_.setup(make_actor());
  heddle::Module<CriticsImpl> critics_ = fabric_.setup(Critics());
  heddle::Module<CriticsImpl> targets_ = fabric_.setup(Critics());
  heddle::Optimizer<torch::optim::Adam> for_actor_ = fabric_.setup(torch::optim::Adam(actor_->parameters(), kRate));
  heddle::Optimizer<torch::optim::Adam> for_critics_ = fabric_.setup(torch::optim::Adam(critics_->parameters(), kRate));
};

}  // namespace examples
