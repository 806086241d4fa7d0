#pragma once

#include <torch/nn/modules.h>
#include <torch/types.h>

#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "common/gpt.h"
#include "common/mlp.h"
#include "common/resnet.h"

namespace bench {

constexpr int64_t kVocabulary = 256;
constexpr int64_t kItems = 100'000;

struct RecurrentImpl : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return head(std::get<0>(cells(tokens(x)))); }

  torch::nn::Embedding tokens = register_module("tokens", torch::nn::Embedding(kVocabulary, 128));
  torch::nn::GRU cells = register_module("cells", torch::nn::GRU(torch::nn::GRUOptions(128, 256).batch_first(true)));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(256, kVocabulary));
};
TORCH_MODULE(Recurrent);

inline torch::nn::Sequential convnet() {
  namespace nn = torch::nn;
  nn::Sequential layers;
  for (const auto& [inputs, outputs] : {std::pair(1, 32), {32, 64}, {64, 128}}) {
    layers->extend(*nn::Sequential(nn::Conv2d(nn::Conv2dOptions(inputs, outputs, 3).padding(1)),
                                   nn::BatchNorm2d(outputs), nn::ReLU(), nn::MaxPool2d(2)));
  }
  layers->extend(*nn::Sequential(nn::Flatten(), nn::Linear(128 * 3 * 3, 10)));
  return layers;
}

inline torch::nn::Sequential recommender() {
  namespace nn = torch::nn;
  return nn::Sequential(nn::Embedding(kItems, 64), nn::Flatten(), nn::Linear(16 * 64, 128), nn::ReLU(),
                        nn::Linear(128, 2));
}

using Network = std::variant<examples::Mlp, examples::Gpt, examples::ResNet50, Recurrent, torch::nn::Sequential>;
using Samples = torch::data::Example<>;

struct Workload {
  std::function<Network()> network;
  std::function<Samples(int64_t count)> samples;
  int64_t samples_per_rank;
  size_t batch_size;
  int epochs;
};

/// By name. workloads.py defines the same ones for Python; change both together.
inline std::map<std::string, Workload> workloads() {
  const auto mlp = [](const std::vector<int64_t>& widths) { return [widths] { return examples::Mlp(widths); }; };
  const auto labelled = [](const std::vector<int64_t>& input_shape, int64_t classes) {
    return [=](int64_t count) {
      auto shape = input_shape;
      shape.insert(shape.begin(), count);
      return Samples(torch::randn(shape), torch::randint(classes, {count}, torch::kInt64));
    };
  };
  constexpr examples::GptOptions kGpt{.vocabulary = kVocabulary, .context = 64, .width = 256, .heads = 4, .depth = 4};
  const auto text = [=](int64_t count) {
    const auto tokens = torch::randint(kVocabulary, {2, count, kGpt.context}, torch::kInt64);
    return Samples(tokens[0], tokens[1]);
  };
  const auto clicks = [](int64_t count) {
    return Samples(torch::randint(kItems, {count, 16}, torch::kInt64), torch::randint(2, {count}, torch::kInt64));
  };

  return {
      {"iris", {mlp({4, 32, 16, 3}), labelled({4}, 3), 128, 16, 400}},
      {"mlp", {mlp({784, 256, 128, 10}), labelled({784}, 10), 1024, 32, 24}},
      {"gpt", {[=] { return examples::Gpt(kGpt); }, text, 64, 8, 6}},
      {"resnet50", {[] { return examples::ResNet50(3, 10); }, labelled({3, 32, 32}, 10), 96, 32, 6}},
      {"gru", {[] { return Recurrent(); }, text, 64, 16, 10}},
      {"convnet", {convnet, labelled({1, 28, 28}, 10), 256, 64, 10}},
      {"embeddings", {recommender, clicks, 2048, 256, 10}},
      {"mlp_parameters_x10", {mlp({784, 1520, 760, 10}), labelled({784}, 10), 1024, 32, 6}},
      {"mlp_samples_x10", {mlp({784, 256, 128, 10}), labelled({784}, 10), 10240, 32, 4}},
      {"mlp_brief", {mlp({784, 256, 128, 10}), labelled({784}, 10), 512, 32, 6}},
  };
}

}  // namespace bench
