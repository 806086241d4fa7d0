// Trains a small CNN or ResNet-50 on Fashion-MNIST or CIFAR-10.
//
//   image_classifier --devices 2
//   image_classifier --devices 2 --model resnet50 --precision bf16-mixed

#include <heddle/heddle.h>
#include <torch/torch.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <exception>
#include <filesystem>
#include <iostream>
#include <limits>
#include <string>

#include "common/accuracy.h"
#include "common/checkpoints.h"
#include "common/cnn.h"
#include "common/data_source.h"
#include "common/image_readers.h"
#include "common/launch_flags.h"
#include "common/resnet.h"

namespace {

struct Settings {
  std::string model = "cnn";
  std::string dataset = "fashion-mnist";
  std::filesystem::path data;
  std::filesystem::path weights;
  std::filesystem::path logs;
  examples::Checkpoints checkpoints;
  int64_t epochs = 2;
  size_t batch_size = 32;
  double learning_rate = 1e-3;
  int64_t log_every = 20;
  int64_t max_steps = std::numeric_limits<int64_t>::max();
  int64_t max_test_images = std::numeric_limits<int64_t>::max();
};

void add_flags(CLI::App& app, Settings& settings) {
  app.add_option("--data", settings.data, "The data set's folder; by default it is found or downloaded")
      ->check(CLI::ExistingDirectory);
  app.add_option("--weights", settings.weights, "Start from those in this file that fit the model");
  app.add_option("--logs", settings.logs, "Write CSV and TensorBoard logs under this folder");
  settings.checkpoints.add_flags(app);
  app.add_option("--max-steps", settings.max_steps, "Stop training after this many")->check(CLI::PositiveNumber);
  app.add_option("--max-test-images", settings.max_test_images, "Test on this many")->check(CLI::PositiveNumber);
  app.option_defaults()->always_capture_default();
  app.add_option("--model", settings.model)->check(CLI::IsMember({"cnn", "resnet50"}));
  app.add_option("--dataset", settings.dataset)->check(CLI::IsMember({"fashion-mnist", "cifar10"}));
  app.add_option("--epochs", settings.epochs, "Passes over the training set")->check(CLI::PositiveNumber);
  app.add_option("--batch-size", settings.batch_size, "Images per rank and step")->check(CLI::PositiveNumber);
  app.add_option("--learning-rate", settings.learning_rate, "Falls linearly to zero")->check(CLI::PositiveNumber);
  app.add_option("--log-every", settings.log_every, "Steps between logged values")->check(CLI::PositiveNumber);
}

examples::ImageSet read_images(const heddle::Fabric& fabric, const Settings& settings) {
  const bool cifar10 = settings.dataset == "cifar10";
  auto folder = settings.data;
  if (folder.empty()) {
    // Rank 0 downloads; the others then find its copy.
    const auto source = cifar10 ? examples::cifar10_source() : examples::fashion_mnist_source();
    fabric.rank_zero_first([&] { folder = examples::locate(source); });
  }
  return cifar10 ? examples::read_cifar10(folder) : examples::read_fashion_mnist(folder);
}

/// Images stay bytes until they are drawn, and are then scaled to [-1, 1].
auto image_dataset(const torch::Tensor& images, const torch::Tensor& labels) {
  using Batch = torch::data::Example<>;
  const auto scale = [](const Batch& batch) { return Batch((batch.data - 127.5) / 127.5, batch.target); };
  return heddle::TensorDataset(images, labels).map(torch::data::transforms::BatchLambda<Batch>(scale));
}

/// Returns false if it was stopped early.
template <class Model>
bool train(heddle::Fabric& fabric, Model& model, const examples::LabelledImages& data, const Settings& settings) {
  auto optimizer = fabric.setup(torch::optim::Adam(model->parameters(), settings.learning_rate));
  auto loader = fabric.setup_dataloader(image_dataset(data.images, data.labels), settings.batch_size);
  const int64_t steps = std::min(settings.max_steps, settings.epochs * static_cast<int64_t>(loader.size()));

  heddle::lr::Scheduler scheduler(optimizer, heddle::lr::linear(steps));

  int64_t epoch = 1;
  int64_t step = 0;
  heddle::RunningMean epoch_loss(fabric);
  const heddle::State state{{"model", model}, {"optimizer", optimizer}, {"scheduler", scheduler},  {"loader", loader},
                            {"epoch", epoch}, {"step", step},           {"epoch_loss", epoch_loss}};
  settings.checkpoints.resume(fabric, state);

  const auto train_step = fabric.compile([&](const torch::data::Example<>& batch) {
    optimizer.zero_grad();
    auto loss = torch::nn::functional::cross_entropy(model->forward(batch.data), batch.target);
    fabric.backward(loss);
    optimizer.step();
    scheduler.step();
    return loss;
  });

  heddle::Throughput throughput(fabric);
  for (; step < steps; ++epoch) {
    for (auto& batch : fabric.progress(loader, "epoch " + std::to_string(epoch))) {
      if (step == steps) break;
      const auto loss = train_step(batch);
      epoch_loss.add(loss, batch.target.size(0));
      throughput.add(batch.target.size(0));
      if (++step % settings.log_every == 0)
        fabric.log_dict({{"loss", loss}, {"images/s", throughput.measure().samples_per_second}});
      if (!settings.checkpoints.after_step(fabric, state, step)) return false;
    }
    const double mean = epoch_loss.value();
    fabric.out() << "epoch " << epoch << "  step " << step << '/' << steps << "  mean loss " << mean << std::endl;
    epoch_loss.reset();
  }
  return true;
}

template <class Network>
void train_and_test(heddle::Fabric& fabric, const Network& network, const examples::ImageSet& data,
                    const Settings& settings) {
  auto model = fabric.setup(network);
  if (!settings.weights.empty()) {
    const heddle::Mismatches left_out = fabric.load_weights(settings.weights, model, {.strict = false});
    for (const auto* keys : {&left_out.missing, &left_out.misshapen}) {
      for (const std::string& key : *keys) fabric.out() << "not loaded: " << key << '\n';
    }
  }
  if (!train(fabric, model, data.train, settings)) return;

  const int64_t count = std::min(settings.max_test_images, data.test.labels.size(0));
  auto loader = fabric.setup_dataloader<torch::data::samplers::SequentialSampler>(
      image_dataset(data.test.images.slice(0, 0, count), data.test.labels.slice(0, 0, count)), settings.batch_size);
  const auto accuracy = examples::measure_accuracy(fabric, model, loader);
  fabric.out() << "test accuracy " << accuracy << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  heddle::Options options;
  Settings settings;
  CLI::App app("Trains an image classifier and tests it.");
  examples::add_launch_flags(app, options);
  add_flags(app, settings);
  CLI11_PARSE(app, argc, argv);

  auto fabric = heddle::launch(options);
  fabric.seed(0);
  if (!settings.logs.empty()) {
    fabric.add_logger(heddle::csv_logger(settings.logs));
    fabric.add_logger(heddle::tensorboard_logger(settings.logs));
    fabric.log_hyperparams(
        {{"model", settings.model}, {"batch_size", settings.batch_size}, {"learning_rate", settings.learning_rate}});
  }
  const auto data = read_images(fabric, settings);
  const auto shape = data.train.images.sizes();
  fabric.out() << settings.model << " on " << settings.dataset << ": " << shape[0] << " training images, "
               << fabric.world_size() << " x " << fabric.device().type() << ", " << fabric.precision() << '\n'
               << std::flush;

  if (settings.model == "resnet50") {
    train_and_test(fabric, examples::ResNet50(shape[1], examples::kImageClasses), data, settings);
  } else {
    train_and_test(fabric, examples::Cnn(shape[1], shape[2], shape[3], examples::kImageClasses), data, settings);
  }
} catch (const std::exception& error) {
  std::cerr << "image_classifier: " << error.what() << '\n';
  return 1;
}
