// Times training steps through Heddle, or in a plain LibTorch loop, and prints a line of JSON per workload.
// run.py compares the results with those of fabric_bench.py, which prints the same fields.

#include <heddle/heddle.h>
#include <torch/torch.h>
#include <torch/version.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cmath>
#include <csignal>
#include <exception>
#include <functional>
#include <iomanip>
#include <iostream>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "common/launch_flags.h"
#include "control.h"
#include "peak_rss.h"
#include "row_dataset.h"
#include "workloads.h"

namespace bench {
namespace {

constexpr double kLearningRate = 1e-3;

struct Result {
  double ms_per_step = 0;
  double first_step_at = 0;  ///< Unix time at which the first step ended.
  double peak_rss_mb = 0;    ///< Of the largest rank, since its process started.
  int64_t parameters = 0;
  double flops = 0;
};

double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

/// How long to time a workload.
struct Schedule {
  int epochs;
  /// If not 0, it runs this many turns of a quarter of the epochs each, after one that warms up. turns.py leads them.
  int turns = 0;
  bool is_first_rank = true;
};

/// After each turn, prints its fastest epoch's milliseconds per step, and stops the process.
void take_turns(const Schedule& schedule, const std::function<double()>& time_epoch) {
  for (int turn = 0; turn <= schedule.turns; ++turn) {
    double ms_per_step = time_epoch();
    for (int epoch = 1; epoch < schedule.epochs / 4; ++epoch) ms_per_step = std::min(ms_per_step, time_epoch());
    if (!schedule.is_first_rank) continue;
    std::cout << ms_per_step << std::endl;
    std::raise(SIGSTOP);
  }
}

using Step = std::function<torch::Tensor(const Samples&)>;

template <class Model, class Backward>
auto step_of(Model& model, torch::optim::Optimizer& optimizer, Backward backward) {
  return [&model, &optimizer, backward](const Samples& batch) {
    optimizer.zero_grad();
    auto loss = torch::nn::functional::cross_entropy(model->forward(batch.data).flatten(0, -2), batch.target.flatten());
    backward(loss);
    optimizer.step();
    return loss;
  };
}

/// A step is all that the loop does: load a batch, forward, backward, reduce and update. Its time is the median over
/// the second half of the epochs, as the first warms up.
template <class Batches>
Result time_steps(const std::vector<torch::Tensor>& parameters, Batches& batches, const Schedule& schedule,
                  const Step& step) {
  Result result;
  const auto time_epoch = [&] {
    const auto start = std::chrono::steady_clock::now();
    int steps = 0;
    torch::Tensor loss;
    for (auto& batch : batches) {
      loss = step(batch);
      if (result.first_step_at == 0) result.first_step_at = unix_time();
      ++steps;
    }
    // Reading the loss also waits for a device that runs behind the host.
    if (!std::isfinite(loss.sum().item<double>())) throw std::runtime_error("the loss is not finite");
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count() / steps;
  };
  if (schedule.turns > 0) {
    take_turns(schedule, time_epoch);
  } else {
    std::vector<double> times(schedule.epochs);
    std::ranges::generate(times, time_epoch);
    result.ms_per_step =
        torch::tensor(times, torch::kFloat64).slice(0, schedule.epochs / 2).quantile(0.5).item<double>();
  }
  result.peak_rss_mb = peak_rss_mb();
  for (const auto& parameter : parameters) result.parameters += parameter.numel();
  return result;
}

/// Seeds LibTorch directly, because `Fabric::seed` would give each rank different data.
Samples make_samples(const Workload& workload, int ranks) {
  torch::manual_seed(0);
  return workload.samples(workload.samples_per_rank * ranks);
}

auto row_by_row(const Samples& samples) { return RowDataset(samples).map(torch::data::transforms::Stack<>()); }

Result run_plain(const Workload& workload, int turns) {
  auto loader = torch::data::make_data_loader(row_by_row(make_samples(workload, 1)), workload.batch_size);
  const auto run = [&](auto model) {
    torch::optim::Adam optimizer(model->parameters(), kLearningRate);
    return time_steps(model->parameters(), *loader, {workload.epochs, turns},
                      step_of(model, optimizer, [](const auto& loss) { loss.backward(); }));
  };
  return std::visit(run, workload.network());
}

/// What to do with a step: time it, or count its arithmetic.
struct Trial {
  heddle::Fabric& fabric;
  bool by_rows = false;
  bool compiles = false;
  int turns = 0;
  bool counts_flops = false;

  template <class Batches>
  Result run(const std::vector<torch::Tensor>& parameters, Batches& batches, int epochs, const Step& step) const {
    if (counts_flops) return {.flops = heddle::count_flops([&] { step(*batches.begin()); })};
    Result result = time_steps(parameters, batches, {epochs, turns, fabric.is_global_zero()}, step);
    result.peak_rss_mb = fabric.all_reduce(result.peak_rss_mb, heddle::Reduce::kMax);
    return result;
  }

  [[nodiscard]] Step prepared(const Step& step) const {
    return compiles ? fabric.compile(step, {.strict = true}) : step;
  }

  [[nodiscard]] auto loader(const Samples& samples, size_t batch_size) const {
    const heddle::LoaderOptions own_order{.seed = static_cast<uint64_t>(samples.data.numel())};
    return by_rows ? fabric.setup_dataloader(row_by_row(samples), batch_size, own_order)
                   : fabric.setup_dataloader(heddle::TensorDataset(samples), batch_size, own_order);
  }
};

Result run_supervised(const Trial& trial, const Workload& workload) {
  heddle::Fabric& fabric = trial.fabric;
  auto loader = trial.loader(make_samples(workload, fabric.world_size()), workload.batch_size);
  const auto run = [&](const auto& network) {
    auto model = fabric.setup(network);
    auto optimizer = fabric.setup(torch::optim::Adam(model->parameters(), kLearningRate));
    const Step step = step_of(model, optimizer, [&](const auto& loss) { fabric.backward(loss); });
    return trial.run(model->parameters(), *loader, workload.epochs, trial.prepared(step));
  };
  return std::visit(run, workload.network());
}

Result run_sac(const Trial& trial) {
  torch::manual_seed(0);
  auto loader = trial.loader(transitions(4096 * trial.fabric.world_size()), 256);
  Sac sac(trial.fabric, kLearningRate);
  return trial.run(sac.parameters(), *loader, 10,
                   trial.prepared([&](const Samples& batch) { return sac.update(batch); }));
}

/// Each observation comes from the host, and each action goes back to it.
Result run_policy(const Trial& trial) {
  const auto policy = trial.fabric.setup(small_policy());
  std::vector<Samples> observations(500);
  for (Samples& each : observations) each.data = torch::randn({1, kObservations});
  const c10::InferenceMode inference;
  const Step act = trial.prepared([&](const Samples& given) { return policy(given.data); });
  const torch::Device device = trial.fabric.device();
  return trial.run(policy->parameters(), observations, 20,
                   [&](const Samples& given) { return act({given.data.to(device), {}}).cpu(); });
}

void print(std::ostream& out, const std::string& workload, int ranks, const Result& result) {
  out << std::fixed << std::setprecision(6) << R"({"workload": ")" << workload << R"(", "ranks": )" << ranks
      << R"(, "threads": )" << torch::get_num_threads() << R"(, "parameters": )" << result.parameters
      << R"(, "ms_per_step": )" << result.ms_per_step << R"(, "first_step_at": )" << result.first_step_at
      << R"(, "peak_rss_mb": )" << result.peak_rss_mb << "}\n"
      << std::flush;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  const auto workloads = bench::workloads();
  std::vector<std::string> known = {"sac", "policy"};
  for (const auto& named : workloads) known.push_back(named.first);
  std::vector<std::string> names;
  bool plain = false;
  bool by_rows = false;
  bool compiles = false;
  bool counts_flops = false;
  int turns = 0;
  heddle::Options options;
  CLI::App app("Times training steps and prints a line of JSON per workload.");
  examples::add_launch_flags(app, options);
  app.add_option("workloads", names, "Run in this order")->required()->check(CLI::IsMember(known));
  app.add_flag("--plain", plain, "Leave Heddle out: stock Adam and make_data_loader, in fp32 on the CPU")
      ->excludes("--accelerator", "--devices", "--strategy", "--precision");
  app.add_flag("--by-rows", by_rows, "Stack each batch from its samples, as the plain loop does");
  app.add_flag("--compile", compiles, "Run the step through fabric.compile")->excludes("--plain");
  app.add_flag("--flops", counts_flops, "Only print the arithmetic of one step, a number per line");
  app.add_option("--turns", turns, "For turns.py: print a time and stop with SIGSTOP, so many times and once more");
  app.set_version_flag("--libtorch-version", TORCH_VERSION);
  CLI11_PARSE(app, argc, argv);

  if (plain) {
    for (const auto& name : names) {
      if (!workloads.contains(name)) throw std::runtime_error(name + " has no plain loop");
      bench::print(std::cout, name, 1, bench::run_plain(workloads.at(name), turns));
    }
    return 0;
  }
  auto fabric = heddle::launch(options);
  const bench::Trial trial{fabric, by_rows, compiles, turns, counts_flops};
  for (const auto& name : names) {
    const bench::Result result = name == "sac"      ? bench::run_sac(trial)
                                 : name == "policy" ? bench::run_policy(trial)
                                                    : bench::run_supervised(trial, workloads.at(name));
    if (counts_flops) {
      fabric.out() << result.flops << '\n';
    } else {
      bench::print(fabric.out(), name, fabric.world_size(), result);
    }
  }
} catch (const std::exception& error) {
  std::cerr << "heddle_bench: " << error.what() << '\n';
  return 1;
}
