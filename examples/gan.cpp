// A GAN with two models and two optimizers learns a ring of eight clusters in the plane.
//
//   gan --devices 2 --logs logs
//   tensorboard --logdir logs

#include <heddle/heddle.h>
#include <torch/torch.h>

#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>
#include <numbers>
#include <ranges>
#include <string>
#include <vector>

#include "common/launch_flags.h"
#include "common/mlp.h"

namespace {

constexpr int64_t kClusters = 8;
constexpr int64_t kNoiseWidth = 8;
constexpr double kSpread = 0.1;

torch::Tensor centres(torch::Device device) {
  const auto angles = torch::arange(kClusters, device) * (2 * std::numbers::pi / kClusters);
  return 2 * torch::stack({angles.cos(), angles.sin()}, 1);
}

torch::Tensor real_points(int64_t count, torch::Device device) {
  const auto clusters = torch::randint(kClusters, {count}, torch::dtype(torch::kInt64).device(device));
  return centres(device).index_select(0, clusters) + (kSpread * torch::randn({count, 2}, device));
}

/// The plane from -3 to 3 as an RGB image, with the real points in blue and the generated ones in yellow.
torch::Tensor scatter_plot(const torch::Tensor& real, const torch::Tensor& generated) {
  constexpr int64_t kSide = 192;
  const auto mark = [](const torch::Tensor& points) {
    const auto cells = ((points.cpu() + 3) * (kSide / 6)).clamp(0, kSide - 1).to(torch::kInt64);
    const auto pixels = ((kSide - 1 - cells.select(1, 1)) * kSide) + cells.select(1, 0);
    return torch::zeros({kSide * kSide}).index_fill_(0, pixels, 1).view({kSide, kSide});
  };
  const auto yellow = mark(generated);
  return torch::stack({yellow, yellow, mark(real)});
}

}  // namespace

int main(int argc, char** argv) try {
  heddle::Options options;
  int64_t steps = 3000;
  int64_t batch_size = 128;
  std::string logs;
  CLI::App app("Trains a GAN on a ring of eight clusters, and counts those that it has found.");
  examples::add_launch_flags(app, options);
  app.option_defaults()->always_capture_default();
  app.add_option("--steps", steps)->check(CLI::PositiveNumber);
  app.add_option("--batch-size", batch_size, "Points per rank and step")->check(CLI::PositiveNumber);
  app.add_option("--logs", logs, "Write the losses and pictures of the samples for TensorBoard under this folder");
  CLI11_PARSE(app, argc, argv);

  auto fabric = heddle::launch(options);
  fabric.seed(0);  // Each rank draws its own points and noise.
  if (!logs.empty()) fabric.add_logger(heddle::tensorboard_logger(logs));
  const auto adam = torch::optim::AdamOptions(2e-3).betas({0.5, 0.999});
  auto generator = fabric.setup(examples::Mlp(std::vector<int64_t>{kNoiseWidth, 64, 64, 2}));
  auto critic = fabric.setup(examples::Mlp(std::vector<int64_t>{2, 64, 64, 1}));
  auto generator_optimizer = fabric.setup(torch::optim::Adam(generator->parameters(), adam));
  auto critic_optimizer = fabric.setup(torch::optim::Adam(critic->parameters(), adam));
  heddle::lr::Scheduler scheduler(generator_optimizer, heddle::lr::linear(steps));
  const auto generate = [&](int64_t count) { return generator(torch::randn({count, kNoiseWidth}, fabric.device())); };

  for (const int64_t step : fabric.progress(std::views::iota(int64_t{0}, steps))) {
    const auto fakes = generate(batch_size);

    critic_optimizer.zero_grad();
    const auto critic_loss = torch::softplus(-critic(real_points(batch_size, fabric.device()))).mean() +
                             torch::softplus(critic(fakes.detach())).mean();
    fabric.backward(critic_loss);
    critic_optimizer.step();

    generator_optimizer.zero_grad();
    const auto generator_loss = torch::softplus(-critic(fakes)).mean();
    fabric.backward(generator_loss);
    generator_optimizer.step();
    scheduler.step();

    fabric.log_dict({{"critic", critic_loss}, {"generator", generator_loss}}, step);
    if (!logs.empty() && (step % 500 == 0 || step == steps - 1)) {
      const torch::NoGradGuard no_grad;
      const auto samples = generate(2000);
      fabric.log_image("samples", scatter_plot(real_points(2000, fabric.device()), samples), step);
      fabric.log_histogram("radius", samples.norm(2, 1), step);
    }
  }

  const torch::NoGradGuard no_grad;
  const auto offsets = generate(2000).unsqueeze(1) - centres(fabric.device());
  const auto shares =
      fabric.all_reduce(offsets.norm(2, 2).lt(3 * kSpread).to(torch::kFloat).mean(0), heddle::Reduce::kMean);
  fabric.out() << "clusters found " << shares.gt(0.25 / kClusters).sum().item<int64_t>() << " of " << kClusters
               << "\npoints in a cluster " << std::lround(100 * shares.sum().item<double>()) << "%\n";
} catch (const std::exception& error) {
  std::cerr << "gan: " << error.what() << '\n';
  return 1;
}
