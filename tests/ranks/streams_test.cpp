#include <algorithm>
#include <array>
#include <cmath>

#include "optim/step_counts.h"
#include "support/expect.h"
#include "support/host_device.h"
#include "support/job.h"
#include "support/training.h"

// These need the host-backed accelerator, whose streams run late and which counts how often the host waits.
namespace heddle::testing {
namespace {

using namespace std::chrono_literals;
using host_device::Faults;
using host_device::FaultScope;

constexpr int kStreamedSteps = 5;
constexpr int kRows = 4;

struct Steps : torch::data::datasets::BatchDataset<Steps, Batch> {
  explicit Steps(const Fabric& fabric) : all(joined_batch(fabric, 0, kStreamedSteps * kRows)) {}
  Batch get_batch(torch::ArrayRef<std::size_t> indices) override {
    const auto first = static_cast<std::int64_t>(indices.front());
    return {all.data.narrow(0, first, std::ssize(indices)), all.target.narrow(0, first, std::ssize(indices))};
  }
  [[nodiscard]] std::optional<std::size_t> size() const override { return all.data.size(0); }
  Batch all;
};

struct Outcome {
  std::vector<torch::Tensor> weights;
  std::int64_t steady_synchronisations;
  std::int64_t side_stream_launches;
};

/// All that a loop does in a step, without ever reading a value.
template <class O>
Outcome train(const Options& options, std::size_t workers = 1) {
  auto fabric = launch(options);
  auto network = make_mlp();
  network[0]->register_buffer("kept_in_step", torch::zeros({3}));
  auto model = fabric.setup(network, kSmallBuckets);
  auto optimizer = fabric.setup(O(model->parameters(), 0.01));
  const auto loader = fabric.setup_dataloader<torch::data::samplers::SequentialSampler>(
      Steps(fabric), torch::data::DataLoaderOptions(kRows).workers(workers));
  const std::int64_t launches = host_device::side_stream_launches();
  std::int64_t warm = 0;
  int step = 0;
  lr::Scheduler scheduler(optimizer, lr::cosine(100));
  RunningMean mean(fabric);
  for (auto& batch : loader) {
    if (step++ == 2) warm = host_device::synchronisations();
    optimizer.zero_grad();
    for (const bool sync : {false, true}) {
      const auto losses = torch::nn::functional::cross_entropy(
          model(batch.data), batch.target, torch::nn::functional::CrossEntropyFuncOptions().reduction(torch::kNone));
      const auto loss = fabric.masked_mean(losses, fabric.to_device(torch::ones({kRows})));
      fabric.backward(loss, {.sync = sync});
      mean.add(fabric.all_reduce(loss, Reduce::kMean));
    }
    fabric.log("norm", fabric.clip_gradients(optimizer, {.max_norm = 0.5}));
    optimizer.step();
    if (options.precision != "16-mixed") scheduler.step();  // which there asks whether the step was skipped
  }
  Outcome outcome{{}, host_device::synchronisations() - warm, host_device::side_stream_launches() - launches};
  for (const torch::Tensor& weight : weights_of(fabric, model)) outcome.weights.push_back(weight.cpu());
  return outcome;
}

std::vector<torch::Tensor> on_the_cpu(Precision precision = "32-true") {
  Options options = job_options(precision);
  options.accelerator = "cpu";
  return train<torch::optim::Adam>(options).weights;
}

HEDDLE_NEEDS(Streams, kTestDevice);

TEST(Streams, MatchTheCpuWhicheverRunsLate) {
  for (const auto& [precision, tolerance] : {std::pair("32-true", 1e-5), {"bf16-mixed", 1e-4}, {"16-mixed", 1e-4}}) {
    const auto expected = on_the_cpu(std::string(precision));
    for (const Faults& faults : {Faults{.default_stream_delay = 100us}, Faults{.side_stream_delay = 2ms}}) {
      const FaultScope late(faults);
      const Outcome outcome = train<torch::optim::Adam>(job_options(std::string(precision)));
      EXPECT_TRUE(all_near(outcome.weights, expected, tolerance)) << precision;
      EXPECT_GT(outcome.side_stream_launches, 3 * kStreamedSteps) << "more than the loader's two copies a step";
    }
  }
}

// A step on the host has to wait for the device.
HEDDLE_NEEDS(SteadySteps, kTestDevice, kNoOffload);

bool steps_right_despite(const Faults& faults) {
  Options options = job_options();
  options.non_finite_loss = "ignore";
  const FaultScope careless(faults);
  auto fabric = launch(options);
  auto model = fabric.setup(make_mlp(), kSmallBuckets);
  auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 1));
  auto plain = make_mlp();
  loss_of(plain, joined_batch(fabric, 0)).backward();
  torch::optim::SGD(plain->parameters(), 1).step();
  fabric.backward(loss_of(model, own_rows(fabric, joined_batch(fabric, 0))));
  optimizer.step();
  const bool right_here = all_near(weights_of(fabric, model), plain->parameters());
  return fabric.all_reduce(right_here, Reduce::kMin);
}

TEST(SteadySteps, GoWrongWithoutTheirEventWaits) {
  // A missing wait shows only if the host outruns the late stream, so a slow or busy host needs longer delays.
  const std::array factors = {1, 4, 16, 64};
  EXPECT_FALSE(std::ranges::all_of(factors, [](int factor) {
    return steps_right_despite({.default_stream_delay = factor * 500us, .side_streams_ignore_events = true});
  }));
  EXPECT_FALSE(std::ranges::all_of(factors, [](int factor) {
    return steps_right_despite({.side_stream_delay = factor * 20ms, .default_stream_ignores_events = true});
  }));
  EXPECT_TRUE(steps_right_despite({.default_stream_delay = 500us})) << "a delay alone must do no harm";
}

TEST(SteadySteps, NeverWaitForTheDevice) {
  const FaultScope late({.default_stream_delay = 20us});
  for (const std::string precision : {"32-true", "bf16-mixed", "16-mixed", "bf16-true"}) {
    EXPECT_EQ(train<torch::optim::Adam>(job_options(precision)).steady_synchronisations, 0) << precision;
  }
  EXPECT_EQ(train<torch::optim::SGD>(job_options("16-mixed"), /*workers=*/0).steady_synchronisations, 0);
  EXPECT_EQ(train<torch::optim::RMSprop>(job_options()).steady_synchronisations, 0);
  EXPECT_GT(train<torch::optim::RMSprop>(job_options("16-mixed")).steady_synchronisations, 0) << "the count must work";
}

TEST(SteadySteps, SkipANonFiniteUpdateOnTheDeviceAndCountAdamsStepsRight) {
  Options options = job_options();
  options.non_finite_loss = "skip";
  auto fabric = launch(options);
  auto model = fabric.setup(make_mlp(), kSmallBuckets);
  auto optimizer = fabric.setup(torch::optim::Adam(model->parameters(), 0.01));
  auto plain = make_mlp();
  torch::optim::Adam plain_optimizer(plain->parameters(), 0.01);
  for (int step = 0; step < 4; ++step) {
    optimizer.zero_grad();
    fabric.backward(loss_of(model, own_rows(fabric, joined_batch(fabric, step))) *
                    (step == 1 && fabric.is_global_zero() ? NAN : 1));
    optimizer.step();
    if (step == 1) continue;
    plain_optimizer.zero_grad();
    loss_of(plain, joined_batch(fabric, step)).backward();
    plain_optimizer.step();
  }
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters()));
  settle_step_counts(optimizer);
  for (const auto& entry : optimizer.state())
    EXPECT_EQ(static_cast<torch::optim::AdamParamState&>(*entry.second).step(), 3);
}

HEDDLE_NEEDS(Streams.ReportANonFiniteLossAtALaterStepWithTheWeightsStillFinite, kSeveralRanks);
TEST(Streams, ReportANonFiniteLossAtALaterStepWithTheWeightsStillFinite) {
  const auto expect_report = [](auto make_optimizer) {
    auto fabric = launch_job();
    auto model = fabric.setup(make_mlp(), kSmallBuckets);
    auto optimizer = fabric.setup(make_optimizer(model->parameters()));
    const auto take_step = [&](double factor) {
      optimizer.zero_grad();
      fabric.backward(loss_of(model, own_rows(fabric, joined_batch(fabric, 0))) *
                      (fabric.global_rank() == 1 ? factor : 1));
      optimizer.step();
    };
    take_step(1);
    const auto before = weights_of(fabric, model);
    EXPECT_TRUE(throws<Error>(
        [&] {
          take_step(INFINITY);
          host_device::finish();
          take_step(1);
        },
        {"on rank 1 in step 2 "}));
    EXPECT_TRUE(all_near(weights_of(fabric, model), before, 0));
  };
  expect_report([](const auto& parameters) { return torch::optim::AdamW(parameters, 0.1); });
  expect_report([](const auto& parameters) { return torch::optim::RMSprop(parameters, 0.1); });
}

TEST(Streams, ALoggedTensorArrivesWithTheValueThatItHadThen) {
  struct Values : Logger {
    void log_metrics(const std::map<std::string, double>& metrics, std::int64_t /*step*/) override {
      seen.push_back(metrics.at("count"));
    }
    std::vector<double> seen;
  };
  const FaultScope late({.default_stream_delay = 2ms});
  const auto logger = std::make_shared<Values>();
  bool logs = false;
  {
    auto fabric = launch_job();
    logs = fabric.is_global_zero();
    fabric.add_logger(logger);
    const torch::Tensor count = fabric.to_device(torch::zeros({}));
    for (int step = 0; step < 3; ++step) fabric.log("count", count.add_(1), step);
  }
  EXPECT_EQ(logger->seen, (logs ? std::vector<double>{1, 2, 3} : std::vector<double>()));
}

TEST(Streams, RanksThatShareADeviceMatchTheCpu) {
  Options options = job_options();
  options.devices = "3,";
  options.ranks_per_device = 2;
  EXPECT_EQ(launch(options).device().index(), 3);
  EXPECT_TRUE(all_near(train<torch::optim::Adam>(options).weights, on_the_cpu()));
}

}  // namespace
}  // namespace heddle::testing
