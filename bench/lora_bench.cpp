// The C++ half of lora.py: a LoRA step of an exported language model in turns, or the memory that loading it takes.

#include <heddle/heddle.h>
#include <torch/nn/functional/loss.h>
#include <torch/optim/adamw.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <csignal>
#include <exception>
#include <filesystem>
#include <iostream>
#include <string>
#include <vector>

#include "common/launch_flags.h"
#include "peak_rss.h"

namespace {

using Model = heddle::Module<heddle::nn::ExportedModule>;

/// As turns.py wants it.
template <class Step>
[[noreturn]] void take_turns(Step&& step, const torch::Tensor& tokens, int warm_up) {
  for (int steps = warm_up;; steps = 1) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < steps; ++i)
      TORCH_CHECK(step(tokens).isfinite().template item<bool>(), "the loss is not finite");
    std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() << std::endl;
    std::raise(SIGSTOP);
  }
}

[[noreturn]] void time_steps(heddle::Fabric& fabric, const Model& model, const torch::Tensor& tokens, bool compiles) {
  auto optimizer = fabric.setup(torch::optim::AdamW(model->parameters(), 1e-4));
  const auto step = [&](const torch::Tensor& batch) {
    optimizer.zero_grad();
    const torch::Tensor ids = batch.slice(1, 0, -1).contiguous();
    const torch::Tensor loss =
        torch::cross_entropy_loss(model(ids, torch::ones_like(ids)).flatten(0, 1), batch.slice(1, 1).flatten());
    fabric.backward(loss);
    optimizer.step();
    return loss.detach();
  };
  // The first few calls of a compiled step record it again.
  if (compiles) take_turns(fabric.compile(step, {.strict = true}), tokens, 5);
  take_turns(step, tokens, 1);
}

}  // namespace

int main(int argc, char** argv) try {
  heddle::Options options;
  std::filesystem::path archive;
  std::vector<std::string> blocks;
  std::vector<int64_t> shape;
  bool compiles = false;
  CLI::App app("Prints a rank's peak memory while it loads a model, or with --batch times LoRA steps for lora.py.");
  examples::add_launch_flags(app, options);
  app.add_option("archive", archive, "From finetune_export.py")->required();
  app.add_option("--blocks", blocks, "The classes of FSDP's units")->required();
  app.add_option("--batch", shape, "Sequences, and tokens in each")->expected(2);
  app.add_flag("--compile", compiles, "Use fabric.compile");
  CLI11_PARSE(app, argc, argv);

  auto fabric = heddle::launch(options);
  const double before = bench::peak_rss_mb();
  const auto model =
      fabric.setup([&] { return heddle::nn::ExportedModule(archive); }, {.units = heddle::units_named(blocks)});
  if (!shape.empty())
    time_steps(fabric, model, fabric.to_device(torch::randint(1000, {shape[0], shape[1] + 1})), compiles);

  double model_mb = 0;
  for (const torch::Tensor& parameter : model->parameters()) model_mb += static_cast<double>(parameter.nbytes()) / 1e6;
  const auto [idle, peak] = fabric.all_reduce(std::pair(before, bench::peak_rss_mb()), heddle::Reduce::kMax);
  fabric.out() << model_mb << ' ' << idle << ' ' << peak << '\n';
} catch (const std::exception& error) {
  std::cerr << "lora_bench: " << error.what() << '\n';
  return 1;
}
