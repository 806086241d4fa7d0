// Compares two ranks as threads with two ranks as processes, in the time of a step and the time to start, and prints
// Markdown tables. Each measurement has a process of its own, and the two ways take turns.

#include <heddle/heddle.h>
#include <torch/torch.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <map>
#include <sstream>
#include <stdexcept>

#include "common/subprocess.h"
#include "workloads.h"

namespace bench {
namespace {

using Clock = std::chrono::steady_clock;

const heddle::Options kTwoRanks{.accelerator = "cpu", .devices = 2};

double ms_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// The median over half a second of short bursts, after the recordings of a compiled step's first calls.
template <class Model>
double ms_per_step(heddle::Fabric& fabric, const Model& network, const Samples& batch, bool compiles) {
  const auto model = fabric.setup(network);
  auto optimizer = fabric.setup(torch::optim::Adam(model->parameters(), 1e-4));
  const auto learn = [&](const Samples& samples) {
    optimizer.zero_grad();
    fabric.backward(torch::nn::functional::cross_entropy(model(samples.data).flatten(0, -2), samples.target.flatten()));
    optimizer.step();
  };
  const auto compiled = fabric.compile(learn, {.strict = true});
  const auto time_steps = [&](int steps) {
    const auto start = Clock::now();
    for (int step = 0; step < steps; ++step) compiles ? compiled(batch) : learn(batch);
    return ms_since(start) / steps;
  };
  time_steps(4);
  const int burst = fabric.broadcast(static_cast<int>(10 / time_steps(1)) + 1);
  std::vector<double> times;
  for (const auto start = Clock::now(); fabric.broadcast(ms_since(start)) < 500;) times.push_back(time_steps(burst));
  return median_of(times);
}

/// Prints the milliseconds until both ranks have met, and those of a step. For threads, also those of a later launch.
void measure(const std::string& name, bool as_threads, bool compiles) {
  const Workload workload = workloads().at(name);
  const auto start = Clock::now();
  const auto run_rank = [&](heddle::Fabric& fabric) {
    fabric.barrier();
    fabric.out() << ms_since(start) << ' ';
    fabric.seed(0);
    const Samples batch = workload.samples(static_cast<int64_t>(workload.batch_size));
    const auto time = [&](const auto& network) { return ms_per_step(fabric, network, batch, compiles); };
    Network network = workload.network();
    const auto* mlp = std::get_if<examples::Mlp>(&network);
    fabric.out() << (mlp != nullptr ? time(*mlp) : time(std::get<examples::Gpt>(network))) << ' ';
  };
  if (!as_threads) {
    auto fabric = heddle::launch(kTwoRanks);
    return run_rank(fabric);
  }
  heddle::launch(kTwoRanks, run_rank);
  std::vector<double> later(21);
  for (double& time : later) {
    const auto again = Clock::now();
    heddle::launch(kTwoRanks, [](heddle::Fabric& fabric) { fabric.barrier(); });
    time = ms_since(again);
  }
  std::cout << median_of(later);
}

std::vector<double> figures_of(const std::vector<std::string>& command) {
  const examples::ProgramResult result = examples::run_program(command);
  if (result.status != 0) throw std::runtime_error("a measurement failed");
  std::istringstream numbers(result.output);
  return {std::istream_iterator<double>(numbers), {}};
}

void compare(const std::string& program, int rounds) {
  std::map<std::string, std::vector<double>> starts;
  std::vector<double> later_launches;
  std::cout << std::setprecision(3) << "| Milliseconds per step | 2 processes | 2 threads | Threads / processes |\n"
            << "| --- | ---: | ---: | ---: |\n";
  for (const std::string workload : {"iris", "mlp", "gpt"}) {
    for (const std::string step : {"as written", "compiled"}) {
      std::map<std::string, std::vector<double>> steps;
      std::vector<double> ratios;
      for (int round = 0; round < rounds; ++round) {
        for (const std::string ranks : {"processes", "threads"}) {
          const auto figures = figures_of({program, "--measure", workload, "--ranks", ranks, "--step", step});
          starts[ranks].push_back(figures.at(0));
          steps[ranks].push_back(figures.at(1));
          if (ranks == "threads") later_launches.push_back(figures.at(2));
        }
        ratios.push_back(steps["threads"].back() / steps["processes"].back());
      }
      std::cout << "| " << workload << ", " << step << " | " << median_of(steps["processes"]) << " | "
                << median_of(steps["threads"]) << " | " << median_of(ratios) << "x |" << std::endl;
    }
  }
  std::cout << "\n| From `launch` until 2 ranks have met | Milliseconds |\n| --- | ---: |\n"
            << "| Processes | " << median_of(starts["processes"]) << " |\n"
            << "| Threads, in a program's first launch | " << median_of(starts["threads"]) << " |\n"
            << "| Threads, in a later launch, and until it has returned | " << median_of(later_launches) << " |\n";
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  int rounds = 5;
  std::string workload;
  std::string ranks = "threads";
  std::string step = "as written";
  CLI::App app("Compares ranks as threads with ranks as processes.");
  app.add_option("--rounds", rounds, "Measurements of each, of which the median counts")->check(CLI::PositiveNumber);
  app.add_option("--measure", workload, "Make one measurement instead")->check(CLI::IsMember({"iris", "mlp", "gpt"}));
  app.add_option("--ranks", ranks, "For --measure")->check(CLI::IsMember({"processes", "threads"}));
  app.add_option("--step", step, "For --measure")->check(CLI::IsMember({"as written", "compiled"}));
  CLI11_PARSE(app, argc, argv);
  workload.empty() ? bench::compare(argv[0], rounds) : bench::measure(workload, ranks == "threads", step == "compiled");
  return 0;
} catch (const std::exception& error) {
  std::cerr << "threads_bench: " << error.what() << '\n';
  return 1;
}
