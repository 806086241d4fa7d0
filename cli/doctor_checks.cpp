#include "doctor_checks.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Functions.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iomanip>

#include "base/text.h"
#include "comm/messages.h"
#include "step/runtime.h"

namespace {

using heddle::concat;

/// The slowest rank's median, in milliseconds. `run` returns what it has received, which must be all `expected`.
double median_of(const heddle::Fabric& fabric, int repeats, const std::function<void()>& prepare,
                 const std::function<at::Tensor()>& run, const at::Tensor& expected, double tolerance) {
  std::vector<double> times;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    prepare();
    std::ignore = at::ones({}, fabric.device()).item<float>();  // waits for a device
    fabric.barrier();
    const auto start = std::chrono::steady_clock::now();
    const at::Tensor result = run();
    std::ignore = result.view(-1)[0].item<float>();
    times.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
    if (!result.allclose(expected.to(result.device()), tolerance))
      throw heddle::CommunicationError(concat("[doctor] rank ", fabric.global_rank(), " received wrong values."));
  }
  std::ranges::sort(times);
  return fabric.all_reduce(times[times.size() / 2], heddle::Reduce::kMax);
}

struct SmallModel : torch::nn::Module {
  SmallModel() {
    at::Generator random = at::detail::createCPUGenerator(1);
    for (const at::Tensor& parameter : parameters()) parameter.detach().uniform_(-0.2, 0.2, random);
  }
  at::Tensor forward(const at::Tensor& input) { return last(middle(first(input).tanh()).tanh()); }

  torch::nn::Linear first = register_module("first", torch::nn::Linear(16, 96));
  torch::nn::Linear middle = register_module("middle", torch::nn::Linear(96, 96));
  torch::nn::Linear last = register_module("last", torch::nn::Linear(96, 4));
};

}  // namespace

void time_collectives(const heddle::Fabric& fabric, const Report& report) {
  heddle::Group& world = *heddle::detail::Runtime::of(fabric).mesh.world;
  const int ranks = world.size();
  const std::size_t bytes = world.bulk_device().is_cpu() ? heddle::kBucketBytes : heddle::kDeviceMessageBytes;
  const auto each = static_cast<std::int64_t>(bytes / sizeof(float) / ranks);
  const auto floats = at::device(fabric.device()).dtype(at::kFloat);
  const heddle::Parcel parcel{at::empty({each * ranks}, floats), at::empty({each}, floats)};
  const auto time = [&](const char* name, const std::string& size, int repeats, const auto&... how) {
    report(name, concat(size, " over ", ranks, ranks > 1 ? " ranks: " : " rank: ", std::fixed, std::setprecision(3),
                        median_of(fabric, repeats, how...), " ms (median of ", repeats, "), values correct"));
  };

  const at::Tensor one = at::ones({1}, floats);
  time(
      "all_reduce", "4 bytes", 101, [] {}, [&] { return fabric.all_reduce(one, heddle::Reduce::kSum); }, one * ranks,
      0.0);

  const std::string size = concat(bytes >> 20, " MiB");
  const auto fill_gradients = [&] { parcel.all.fill_((world.rank() + 1) * world.gradient_scale()); };
  // A ring rounds at every rank, and to 16 bits if gradients are compressed.
  const double rounding = (world.context().gradient_dtype ? 0.01 : 1e-5) * std::sqrt(ranks);
  const at::Tensor mean = at::full({}, (ranks + 1) / 2.0, floats);
  time(
      "all_reduce", size, 7, fill_gradients,
      [&] {
        world.average_gradients(std::span(&parcel.all, 1));
        return parcel.all;
      },
      mean, rounding);
  time(
      "reduce_scatter", size, 7, fill_gradients,
      [&] {
        world.average_gradients(std::span(&parcel, 1));
        return parcel.own;
      },
      mean, rounding);
  time(
      "all_gather", size, 7, [&] { parcel.all.fill_(-1), parcel.own.fill_(world.rank()); },
      [&] {
        world.all_gather(parcel.all, parcel.own);
        return parcel.all.view({ranks, each});
      },
      at::arange(ranks, floats).unsqueeze(1), 0.0);
}

void test_training(heddle::Fabric& fabric, const char* strategy, const Report& report) {
  constexpr int kSteps = 5;
  constexpr std::int64_t kRows = 4;
  constexpr double kTolerance = 1e-5;
  const auto settings = torch::optim::SGDOptions(0.1).momentum(0.9);
  // Small buckets, so that they leave while backward runs.
  auto model = fabric.setup(std::make_shared<SmallModel>(), {.bucket_bytes = 8 << 10});
  auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), settings));
  SmallModel plain;
  torch::optim::SGD plain_optimizer(plain.parameters(), settings);
  const auto loss_of = [](const at::Tensor& output, const at::Tensor& input) {
    return at::mse_loss(output, input.narrow(1, 0, 4));
  };

  at::Generator random = at::detail::createCPUGenerator(2);
  for (int step = 0; step < kSteps; ++step) {
    const at::Tensor joined = at::randn({kRows * fabric.world_size(), 16}, random);
    const at::Tensor own = joined.narrow(0, kRows * fabric.global_rank(), kRows).to(fabric.device());
    optimizer.zero_grad();
    fabric.backward(loss_of(model(own), own));
    optimizer.step();
    plain_optimizer.zero_grad();
    loss_of(plain.forward(joined), joined).backward();
    plain_optimizer.step();
  }

  at::Tensor largest = at::zeros({});
  fabric.with_full_parameters(model, [&] {
    for (const auto& expected : plain.named_parameters()) {
      const at::Tensor actual = model->named_parameters()[expected.key()].detach().cpu();
      largest = at::maximum(largest, (actual - expected->detach()).abs().max());
    }
  });
  const double difference = fabric.all_reduce(largest.item<double>(), heddle::Reduce::kMax);
  const std::string finding =
      concat("after ", kSteps, " steps, the weights differ from one process's by ", std::setprecision(2), difference);
  if (!(difference <= kTolerance))
    throw heddle::Error(concat("[doctor] Under ", strategy, ", ", finding, ". The limit is ", kTolerance, "."));
  report(strategy, "passed: " + finding);
}
