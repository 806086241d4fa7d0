// Trains three models on every device and precision that this machine has, to show when an accelerator pays.

#include <heddle/heddle.h>
#include <torch/torch.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <exception>
#include <functional>
#include <iomanip>
#include <iostream>
#include <string>
#include <vector>

#include "common/gpt.h"
#include "common/mlp.h"

namespace {

using Seconds = std::chrono::duration<double>;

struct Figures {
  double ms_per_step;
  double peak_mb;
};

/// An accelerator runs behind the host, so the clock is read only after a value has been, which waits for it.
template <class Network>
Figures train(heddle::Fabric& fabric, const Network& network, const heddle::TensorDataset<>& dataset, size_t batch_size,
              Seconds duration) {
  auto model = fabric.setup(network);
  auto optimizer = fabric.setup(torch::optim::Adam(model->parameters(), 1e-4));
  auto loader = fabric.setup_dataloader(dataset, batch_size);
  auto batch = loader.end();
  const auto time_steps = [&](int steps) {
    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < steps; ++step) {
      if (batch != loader.end()) ++batch;
      if (batch == loader.end()) batch = loader.begin();
      optimizer.zero_grad();
      fabric.backward(torch::nn::functional::cross_entropy(model(batch->data).flatten(0, -2), batch->target.flatten()));
      optimizer.step();
    }
    std::ignore = model->parameters().back().flatten()[0].template item<double>();
    return Seconds(std::chrono::steady_clock::now() - start) / steps;
  };

  time_steps(2);  // The warm-up: kernels are loaded, and the allocator fills its pools.
  fabric.reset_peak_memory();
  const Seconds per_step = time_steps(std::max(1, static_cast<int>(duration / time_steps(1))));
  return {1000 * per_step.count(), static_cast<double>(fabric.memory().peak) / 1e6};
}

using Workload = std::function<Figures(heddle::Fabric&, Seconds)>;

Workload mlp(const std::vector<int64_t>& widths, int64_t samples, size_t batch_size) {
  return [=](heddle::Fabric& fabric, Seconds duration) {
    const heddle::TensorDataset dataset(torch::randn({samples, widths.front()}),
                                        torch::randint(widths.back(), {samples}));
    return train(fabric, examples::Mlp(widths), dataset, batch_size, duration);
  };
}

Figures gpt(heddle::Fabric& fabric, Seconds duration) {
  const examples::GptOptions options;
  const auto tokens = torch::randint(options.vocabulary, {2, 256, options.context});
  return train(fabric, examples::Gpt(options), {tokens[0], tokens[1]}, 8, duration);
}

/// The CPU, then each device of the best accelerator.
std::vector<heddle::Options> devices_present() {
  std::vector<heddle::Options> all = {{.accelerator = "cpu", .devices = 1}};
  if (heddle::launch({.devices = 1}).device().is_cpu()) return all;
  for (int id = 0; id < at::accelerator::deviceCount(); ++id) all.push_back({.devices = std::to_string(id) + ','});
  return all;
}

void print_rows(const std::string& name, const Workload& workload, const std::vector<std::string>& precisions,
                Seconds duration) {
  double baseline = 0;
  for (heddle::Options options : devices_present()) {
    const torch::Device device = heddle::launch(options).device();
    for (const std::string& precision : precisions) {
      options.precision = precision;
      if (device.is_mps() && options.precision == "64-true") continue;  // MPS has no fp64
      auto fabric = heddle::launch(options);
      fabric.seed(0);
      std::cout << "| " << name << " | " << fabric.device() << " | " << precision << " | " << std::fixed;
      try {
        const Figures figures = workload(fabric, duration);
        if (baseline == 0) baseline = figures.ms_per_step;
        std::cout << std::setprecision(2) << figures.ms_per_step << " | " << std::setprecision(1) << figures.peak_mb
                  << " | " << std::setprecision(2) << baseline / figures.ms_per_step << "x |" << std::endl;
      } catch (const c10::TypeError&) {  // a device that lacks the dtype
        std::cout << "not on this device | | |" << std::endl;
      }
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, Workload> workloads = {
      {"mlp", mlp({784, 256, 128, 10}, 1000, 32)}, {"wide-mlp", mlp({784, 2048, 2048, 10}, 4096, 256)}, {"gpt", gpt}};
  std::vector<std::string> models = {"mlp", "wide-mlp", "gpt"};
  std::vector<std::string> precisions = {"32-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true"};
  double seconds = 1;
  CLI::App app(
      "Prints time, memory and speed-up over the first row, which is the CPU's, for each device and precision.");
  app.option_defaults()->always_capture_default();
  app.add_option("--models", models)->check(CLI::IsMember(workloads));
  app.add_option("--precisions", precisions);
  app.add_option("--seconds", seconds, "Of timed steps, for each row")->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);

  std::cout << "| Model | Device | Precision | ms per step | Peak MB | Speed-up |\n| --- | --- | --- | ---: | ---: | "
               "---: |\n";
  for (const std::string& name : models) print_rows(name, workloads.at(name), precisions, Seconds(seconds));
} catch (const std::exception& error) {
  std::cerr << "device_benchmark: " << error.what() << '\n';
  return 1;
}
