// Proximal policy optimisation on a cart-pole. Every rank runs its own environments, and all learn one policy.
//
//   ppo --devices 2

#include <heddle/heddle.h>
#include <torch/torch.h>

#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>
#include <vector>

#include "cart_pole.h"
#include "common/launch_flags.h"

namespace {

using examples::CartPole;
using torch::Tensor;

constexpr int64_t kEnvironments = 8;  // on each rank
constexpr int64_t kHorizon = 128;
constexpr int kPasses = 8;
constexpr size_t kBatchSize = 256;
constexpr double kDiscount = 0.98;
constexpr double kTraceDecay = 0.9;
constexpr double kClip = 0.2;

struct AgentImpl : torch::nn::Module {
  static torch::nn::Sequential network(int64_t outputs) {
    using namespace torch::nn;  // NOLINT(google-build-using-namespace)
    return Sequential(Linear(4, 64), Tanh(), Linear(64, 64), Tanh(), Linear(64, outputs));
  }

  /// The log-probability of each action, and the state's value.
  std::pair<Tensor, Tensor> forward(const Tensor& observations) {
    return {actor->forward(observations).log_softmax(1), critic->forward(observations).squeeze(1)};
  }

  torch::nn::Sequential actor = register_module("actor", network(2));
  torch::nn::Sequential critic = register_module("critic", network(1));
};
TORCH_MODULE(Agent);

struct Experience {
  Tensor observations;
  Tensor actions;
  Tensor log_probabilities;
  Tensor advantages;
  Tensor returns;
};
auto tensors(Experience& e) {
  return std::tie(e.observations, e.actions, e.log_probabilities, e.advantages, e.returns);
}

Tensor observe(const std::vector<CartPole>& worlds) {
  std::vector<float> values;
  for (const CartPole& world : worlds)
    values.insert(values.end(), world.observation().begin(), world.observation().end());
  return torch::tensor(values).view({-1, 4});
}

/// Plays `kHorizon` steps in each environment, and adds the return of each episode that ends to `returns`.
template <class Act>
Experience play(const heddle::Fabric& fabric, const Act& act, std::vector<CartPole>& worlds,
                heddle::RunningMean& returns) {
  const torch::NoGradGuard no_grad;
  const auto ask = [&](const Tensor& observations) {
    const auto [policy, value] = act(fabric.to_device(observations));
    return std::pair(policy.cpu(), value.cpu());
  };
  const auto table = [] { return torch::zeros({kHorizon, kEnvironments}); };
  const Experience all{torch::empty({kHorizon, kEnvironments, 4}), table().to(torch::kInt64), table(), table(),
                       table()};
  const Tensor next_values = table();
  const Tensor goes_on = table();
  for (int64_t step = 0; step < kHorizon; ++step) {
    const auto [policy, value] = ask(all.observations[step].copy_(observe(worlds)));
    const Tensor actions = policy.exp().multinomial(1);
    all.actions[step].copy_(actions.squeeze(1));
    all.log_probabilities[step].copy_(policy.gather(1, actions).squeeze(1));
    all.returns[step].copy_(value);
    std::vector<CartPole::Outcome> outcomes;
    outcomes.reserve(kEnvironments);
    for (int64_t i = 0; i < kEnvironments; ++i) outcomes.push_back(worlds[i].push(actions[i].item<int64_t>() == 1));
    next_values[step].copy_(ask(observe(worlds)).second);  // An episode that runs out of time would have earned more.
    for (int64_t i = 0; i < kEnvironments; ++i) {
      if (outcomes[i] == CartPole::Outcome::kFell) next_values[step][i] = 0;
      if (outcomes[i] == CartPole::Outcome::kGoesOn) {
        goes_on[step][i] = 1;
      } else {
        returns.add(worlds[i].steps());
        worlds[i].reset();
      }
    }
  }
  // Generalised advantage estimation. Rewards are scaled so that values stay within 1.
  all.advantages.copy_((1 - kDiscount) + (kDiscount * next_values) - all.returns);
  for (int64_t step = kHorizon - 2; step >= 0; --step)
    all.advantages[step].add_(kDiscount * kTraceDecay * goes_on[step] * all.advantages[step + 1]);
  all.returns.add_(all.advantages);
  return {all.observations.flatten(0, 1), all.actions.flatten(), all.log_probabilities.flatten(),
          (all.advantages.flatten() - all.advantages.mean()) / (all.advantages.std() + 1e-8), all.returns.flatten()};
}

Tensor ppo_loss(const heddle::Module<AgentImpl>& agent, const Experience& batch) {
  const auto [policy, value] = agent(batch.observations);
  const Tensor ratio = (policy.gather(1, batch.actions.unsqueeze(1)).squeeze(1) - batch.log_probabilities).exp();
  const Tensor gain = torch::minimum(ratio * batch.advantages, ratio.clamp(1 - kClip, 1 + kClip) * batch.advantages);
  return (value - batch.returns).square().mean() - gain.mean();
}

}  // namespace

int main(int argc, char** argv) try {
  heddle::Options options;
  int most_rounds = 200;
  double goal = 450;
  CLI::App app("Trains an agent to balance a pole, until its mean return reaches the goal.");
  examples::add_launch_flags(app, options);
  app.option_defaults()->always_capture_default();
  app.add_option("--goal", goal, "Of at most 500")->check(CLI::Range(1, CartPole::kMostSteps));
  app.add_option("--max-rounds", most_rounds, "Fail after this many")->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);

  auto fabric = heddle::launch(options);
  fabric.seed(0);
  auto agent = fabric.setup(Agent());
  auto optimizer = fabric.setup(torch::optim::Adam(agent->parameters(), 1e-3));
  std::vector<CartPole> worlds;
  worlds.reserve(kEnvironments);
  for (int64_t i = 0; i < kEnvironments; ++i) worlds.emplace_back((fabric.data_rank() * kEnvironments) + i);

  const auto act = fabric.compile([&](const Tensor& observations) { return agent(observations); });
  const auto learn = fabric.compile([&](const Experience& batch) {
    optimizer.zero_grad();
    fabric.backward(ppo_loss(agent, batch));
    fabric.clip_gradients(optimizer, {.max_norm = 0.5});
    optimizer.step();
  });

  heddle::RunningMean returns(fabric);
  for (int round = 1; round <= most_rounds; ++round) {
    // Each rank has its own experience, so there is nothing to divide. Each round's loader shuffles in its own way.
    const auto loader = fabric.setup_dataloader(heddle::TensorDataset(play(fabric, act, worlds, returns)), kBatchSize,
                                                {.shard = false, .seed = round});
    for (int pass = 0; pass < kPasses; ++pass) {
      for (const Experience& batch : loader) learn(batch);
    }
    if (round % 4 != 0) continue;  // By then every environment has ended an episode.
    const double mean = returns.value();
    returns.reset();
    fabric.out() << "round " << round << "  mean return " << mean << std::endl;
    if (mean >= goal) return 0;
  }
  fabric.out() << "the goal of " << goal << " was not reached\n";
  return 1;
} catch (const std::exception& error) {
  std::cerr << "ppo: " << error.what() << '\n';
  return 1;
}
