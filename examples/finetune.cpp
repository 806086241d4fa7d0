// Fine-tunes a causal language model that finetune_export.py has exported: its adapters, or else all of it.

#include <heddle/heddle.h>
#include <torch/torch.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <exception>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

#include "common/checkpoints.h"
#include "common/data_error.h"
#include "common/file_bytes.h"
#include "common/launch_flags.h"

namespace {

using Model = heddle::Module<heddle::nn::ExportedModule>;
using Batch = std::vector<torch::Tensor>;

/// Ends a passage in a file, and pads one in a batch.
constexpr int64_t kNoToken = -1;

struct Settings {
  std::filesystem::path folder;
  examples::Checkpoints checkpoints;
  bool recompute = false;
  size_t batch_size = 2;
  int64_t accumulate = 2;
  int64_t steps = 12;
  int64_t warm_up = 2;
  double learning_rate = 0;
  int64_t evaluate_every = 100;
};

void add_flags(CLI::App& app, Settings& settings) {
  app.add_option("folder", settings.folder, "What finetune_export.py wrote")->required()->check(CLI::ExistingDirectory);
  settings.checkpoints.add_flags(app);
  app.add_flag("--recompute", settings.recompute, "Recompute each block's activations in backward");
  app.add_option("--learning-rate", settings.learning_rate, "AdamW's highest; 1e-3 for adapters, and else 5e-5")
      ->check(CLI::PositiveNumber);
  const auto add = [&](const char* flag, auto& value, const char* help) {
    app.add_option(flag, value, help)->check(CLI::PositiveNumber)->capture_default_str();
  };
  add("--batch-size", settings.batch_size, "Passages per rank and backward pass");
  add("--accumulate", settings.accumulate, "Backward passes per step");
  add("--steps", settings.steps, "Optimizer steps");
  add("--warm-up", settings.warm_up, "Steps over which the rate rises");
  add("--evaluate-every", settings.evaluate_every, "Steps between evaluations");
}

class Passages : public torch::data::datasets::Dataset<Passages, torch::Tensor> {
 public:
  explicit Passages(const std::filesystem::path& file) {
    auto bytes = examples::read_bytes(file);
    const auto tokens = torch::from_blob(bytes.data(), {std::ssize(bytes) / 4}, torch::kInt32).to(torch::kLong);
    if (bytes.empty() || bytes.size() % 4 != 0 || tokens[-1].item<int64_t>() != kNoToken) {
      throw examples::DataError(file, "is cut short. Run finetune_export.py again");
    }
    int64_t start = 0;
    for (const torch::Tensor& end : (tokens == kNoToken).nonzero().unbind()) {
      passages_.push_back(tokens.slice(0, start, end.item<int64_t>()));
      start = end.item<int64_t>() + 1;
    }
  }

  torch::Tensor get(size_t index) override { return passages_[index]; }
  [[nodiscard]] std::optional<size_t> size() const override { return passages_.size(); }

 private:
  std::vector<torch::Tensor> passages_;
};

/// Every token but a passage's first is predicted.
int64_t count_targets(const Batch& passages) {
  int64_t count = 0;
  for (const torch::Tensor& passage : passages) count += passage.numel() - 1;
  return count;
}

torch::Tensor summed_loss(const Model& model, const Batch& passages) {
  const torch::Tensor padded = torch::nn::utils::rnn::pad_sequence(passages, /*batch_first=*/true, kNoToken);
  const torch::Tensor ids = padded.slice(1, 0, -1);
  const torch::Tensor logits = model(ids.clamp_min(0), (ids != kNoToken).to(torch::kLong));
  const auto options = torch::nn::functional::CrossEntropyFuncOptions().ignore_index(kNoToken).reduction(torch::kSum);
  return torch::nn::functional::cross_entropy(logits.flatten(0, 1).to(torch::kFloat), padded.slice(1, 1).flatten(),
                                              options);
}

void evaluate(heddle::Fabric& fabric, const Model& model, const Settings& settings) {
  const torch::NoGradGuard no_grad;
  model->eval();
  std::pair<double, int64_t> sum_and_count = {};
  for (const Batch& batch : fabric.setup_dataloader<torch::data::samplers::SequentialSampler>(
           Passages(settings.folder / "held_out.tokens"), settings.batch_size)) {
    sum_and_count.first += summed_loss(model, batch).item<double>();
    sum_and_count.second += count_targets(batch);
  }
  const auto [sum, count] = fabric.all_reduce(sum_and_count, heddle::Reduce::kSum);
  fabric.out() << "held-out loss " << sum / static_cast<double>(count) << std::endl;
  model->train();
}

/// Returns the mean loss of the step's tokens, over all ranks. Each token counts alike, whichever batch it is in.
double accumulate_gradients(heddle::Fabric& fabric, const Model& model, const std::vector<Batch>& batches) {
  int64_t own_targets = 0;
  for (const Batch& batch : batches) own_targets += count_targets(batch);
  // Backward takes the mean over the ranks, so each divides by the mean of their counts.
  const double targets = fabric.all_reduce(static_cast<double>(own_targets), heddle::Reduce::kMean);
  auto total = torch::zeros({}, fabric.device());
  for (const Batch& batch : batches) {
    const torch::Tensor loss = summed_loss(model, batch) / targets;
    fabric.backward(loss, {.sync = &batch == &batches.back()});
    total += loss.detach();
  }
  return fabric.all_reduce(total, heddle::Reduce::kMean).item<double>();
}

/// Returns false if it was stopped early.
bool train(heddle::Fabric& fabric, const Model& model, const Settings& settings) {
  auto optimizer = fabric.setup(torch::optim::AdamW(model->parameters(), settings.learning_rate));
  const auto decay = heddle::lr::linear(std::max<int64_t>(settings.steps - settings.warm_up, 1));
  heddle::lr::Scheduler scheduler(optimizer, heddle::lr::warm_up(settings.warm_up, decay));
  auto loader = fabric.setup_dataloader(Passages(settings.folder / "train.tokens"), settings.batch_size);
  int64_t step = 0;
  const heddle::State state{
      {"model", model}, {"optimizer", optimizer}, {"scheduler", scheduler}, {"loader", loader}, {"step", step}};
  settings.checkpoints.resume(fabric, state);
  evaluate(fabric, model, settings);
  auto next = loader.end();
  while (step < settings.steps) {
    std::vector<Batch> batches;
    while (std::ssize(batches) < settings.accumulate) {
      if (next != loader.end()) ++next;
      while (next == loader.end()) next = loader.begin();
      batches.push_back(*next);
    }
    optimizer.zero_grad();
    const double loss = accumulate_gradients(fabric, model, batches);
    fabric.clip_gradients(optimizer, {.max_norm = 1.0});
    optimizer.step();
    scheduler.step();
    fabric.out() << "step " << ++step << "  loss " << loss << std::endl;
    if (!settings.checkpoints.after_step(fabric, state, step)) return false;
    if (step % settings.evaluate_every == 0 || step == settings.steps) evaluate(fabric, model, settings);
  }
  return true;
}

/// In its files, PEFT leaves out the adapter's own name. Empty for a weight that is no adapter's.
std::string peft_name(std::string name) {
  const std::string adapter = ".default";
  const size_t at = name.rfind(adapter);
  return at == std::string::npos ? "" : name.erase(at, adapter.size());
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  heddle::Options options;
  CLI::App app("Fine-tunes an exported language model, and saves the result for Python's from_pretrained.");
  examples::add_launch_flags(app, options);
  add_flags(app, settings);
  CLI11_PARSE(app, argc, argv);
  const auto tuned = settings.folder / "tuned";
  settings.checkpoints.trainable_only = true;
  std::ifstream names(settings.folder / "blocks.txt");
  const std::vector<std::string> blocks(std::istream_iterator<std::string>(names), {});

  auto fabric = heddle::launch(options);
  fabric.seed(0);
  heddle::nn::ExportedOptions exported;
  if (settings.recompute) exported.recompute = blocks;
  const auto model = fabric.setup([&] { return heddle::nn::ExportedModule(settings.folder / "model.pt2", exported); },
                                  {.units = blocks.empty() ? nullptr : heddle::units_named(blocks)});
  const bool has_adapters =
      std::ranges::any_of(model->named_parameters().keys(), [](const auto& name) { return !peft_name(name).empty(); });
  if (settings.learning_rate == 0) settings.learning_rate = has_adapters ? 1e-3 : 5e-5;
  fabric.out() << std::fixed << std::setprecision(4);
  if (!train(fabric, model, settings)) return 0;
  if (has_adapters) {
    fabric.save_weights(tuned / "adapter_model.safetensors", model, {.trainable_only = true, .rename = peft_name});
  } else {
    fabric.save_weights(tuned / "model.safetensors", model);
  }
  fabric.out() << "saved to " << tuned.string() << '\n';
} catch (const std::exception& error) {
  std::cerr << "finetune: " << error.what() << '\n';
  return 1;
}
