// Measures what Heddle adds to a run, and prints a line of JSON for tuning.py:
//   drift    the share of a workload's run that goes to comparing the ranks
//   shapes   the peak memory of a loop whose batch has another size at every step

#include <heddle/heddle.h>
#include <torch/torch.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <iostream>
#include <string>
#include <vector>

#include "peak_rss.h"
#include "step/runtime.h"
#include "workloads.h"

namespace bench {
namespace {

template <class Work>
double seconds_for(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

template <class Model>
torch::Tensor loss_of(Model& model, const Samples& batch) {
  return torch::nn::functional::cross_entropy(model->forward(batch.data).flatten(0, -2), batch.target.flatten());
}

/// The check cannot be turned off, and costs less than two runs differ. So a second one is timed beside the job's own.
template <class Network>
void measure_drift_check(const Workload& workload, const Network& network) {
  auto fabric = heddle::launch();
  auto& job = heddle::detail::Runtime::of(fabric);
  torch::manual_seed(0);
  const Samples samples = workload.samples(workload.samples_per_rank * fabric.world_size());
  const auto loader = fabric.setup_dataloader(heddle::TensorDataset(samples), workload.batch_size);
  auto model = fabric.setup(network);
  auto optimizer = fabric.setup(torch::optim::Adam(model->parameters()));
  std::vector<std::shared_ptr<heddle::Parameter>> parameters;
  for (const auto& tensor : model->parameters()) parameters.push_back(job.models.find(tensor));

  heddle::ReplicaCheck check(job.models, fabric.device());
  double checking = 0;
  const auto step = [&](const Samples& batch) {
    optimizer.zero_grad();
    const auto loss = loss_of(model, batch);
    std::int64_t due = 0;
    checking += seconds_for([&] { due = check.before_backward(loss, /*sync=*/true, {}); });
    fabric.backward(loss);
    checking += seconds_for([&] {
      check.after_backward(due);
      check.before_step(parameters);
    });
    optimizer.step();
  };
  constexpr int kSteps = 1000;
  double whole = 0;
  std::size_t steps = 0;
  // A slow workload stops early, which only makes the share larger.
  for (; steps < kSteps && fabric.broadcast(whole) < 10; steps += loader.size()) {
    whole += seconds_for([&] {
      for (const auto& batch : loader) step(batch);
    });
  }
  const double share = fabric.all_reduce(checking / (whole - checking), heddle::Reduce::kMax);
  fabric.out() << R"({"share": )" << share << R"(, "steps": )" << steps << "}\n";
}

void measure_shapes(int steps) {
  auto fabric = heddle::launch();
  fabric.seed(0);
  auto model = fabric.setup(examples::Mlp(std::vector<int64_t>{512, 1024, 1024, 10}));
  auto optimizer = fabric.setup(torch::optim::Adam(model->parameters()));
  const double seconds = seconds_for([&] {
    for (int step = 0; step < steps; ++step) {
      const auto rows = torch::randint(256, 2048, {}).item<int64_t>();
      optimizer.zero_grad();
      fabric.backward(loss_of(model, {torch::randn({rows, 512}), torch::randint(10, {rows})}));
      optimizer.step();
    }
  });
  fabric.out() << R"({"peak_rss_mb": )" << peak_rss_mb() << R"(, "ms_per_step": )" << 1000 * seconds / steps << "}\n";
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  const auto workloads = bench::workloads();
  std::string name;
  int steps = 300;
  CLI::App app("Measures what Heddle adds to a run, and prints JSON.");
  app.require_subcommand(1);
  auto* const drift = app.add_subcommand("drift");
  drift->add_option("workload", name)->required()->check(CLI::IsMember(workloads));
  app.add_subcommand("shapes")->add_option("steps", steps)->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);

  if (!drift->parsed()) {
    bench::measure_shapes(steps);
    return 0;
  }
  const bench::Workload& workload = workloads.at(name);
  std::visit([&](const auto& network) { bench::measure_drift_check(workload, network); }, workload.network());
} catch (const std::exception& error) {
  std::cerr << "overhead_bench: " << error.what() << '\n';
  return 1;
}
