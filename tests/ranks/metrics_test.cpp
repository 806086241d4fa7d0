#include <thread>

#include "checkpoint/folders.h"
#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

namespace heddle::testing {
namespace {

using torch::data::samplers::RandomSampler;
using torch::data::samplers::SequentialSampler;

HEDDLE_NEEDS(Metrics, kOneStrategy);

TEST(Metrics, ARunningMeanIsExactOverUnequalSharesAndThroughACheckpoint) {
  auto fabric = launch_job();
  RunningMean mean(fabric);
  EXPECT_TRUE(std::isnan(mean.value()));
  // Rank r has the numbers from r * r on, 2r + 1 of them.
  const int rank = fabric.global_rank();
  mean.add(rank * rank);
  mean.add(fabric.to_device(torch::arange(rank) + ((rank * rank) + 1)));
  mean.add(fabric.to_device((torch::arange(rank, torch::kFloat) + ((rank * rank) + rank + 1)).mean()), rank);
  const double expected = (std::pow(fabric.world_size(), 2) - 1) / 2;
  EXPECT_EQ(mean.value(), expected);

  const SharedFolder folder(fabric);
  fabric.save(folder / "mean", {{"mean", mean}});
  mean.reset();
  mean.add(7);
  EXPECT_EQ(mean.value(), 7);
  fabric.load(folder / "mean", {{"mean", mean}});
  EXPECT_EQ(mean.value(), expected);
  EXPECT_TRUE(throws<UsageError>([&] { mean.add(1, -1); }, {"weight", "-1"}));
}

template <class Sampler>
void expect_dataset_order(std::int64_t samples, std::size_t batch_size) {
  SCOPED_TRACE(c10::str(samples, " samples in batches of ", batch_size));
  auto fabric = launch_job();
  const torch::Tensor data = torch::arange(2 * samples).view({samples, 2});
  const auto loader = fabric.setup_dataloader<Sampler>(TensorDataset(data), batch_size);
  for (int epoch = 0; epoch < 2; ++epoch) {
    std::vector<torch::Tensor> predictions;
    for (const torch::Tensor& batch : loader) predictions.push_back(3 * batch);
    EXPECT_TRUE(near(fabric.gather_in_order(loader, predictions), 3 * data, 0));
  }
}

TEST(Metrics, PredictionsComeBackOnceEachInTheDatasetsOrder) {
  for (const auto& [samples, batch_size] : {std::pair(23, 4), {7, 1}, {1, 4}}) {
    expect_dataset_order<SequentialSampler>(samples, batch_size);  // some ranks a batch short
    expect_dataset_order<RandomSampler>(samples, batch_size);      // some samples twice
  }
}

TEST(Metrics, PredictionsThatDoNotFitThePassAreAnErrorOnEveryRank) {
  auto fabric = launch_job();
  const auto loader = fabric.setup_dataloader(TensorDataset(torch::ones({2 * fabric.world_size()})), 2);
  std::vector<torch::Tensor> rows(loader.begin(), loader.end());
  if (fabric.is_global_zero()) rows.push_back(rows[0]);
  EXPECT_TRUE(throws<Error>([&] { std::ignore = fabric.gather_in_order(loader, rows); }, {"4 rows for the 2 samples"}));
  if (fabric.world_size() == 1) return;
  rows = {torch::ones({2, fabric.is_global_zero() ? 3 : 5})};
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.gather_in_order(loader, rows); }, {"[2, 3]", "[2, 5]"}));
}

TEST(Metrics, PredictionsOfAPassWithGapsAreAnError) {
  auto fabric = launch_job();
  fabric.seed(0);
  const auto loader = fabric.setup_dataloader(TensorDataset(torch::ones({100})), 2);
  const std::vector<torch::Tensor> rows = {*loader.begin()};
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.gather_in_order(loader, rows); }, {"left out sample"}));
}

TEST(Metrics, ThroughputCountsAllRanksSinceItsLastCall) {
  auto fabric = launch_job();
  const auto start = std::chrono::steady_clock::now();
  fabric.barrier();
  Throughput throughput(fabric, {.flops_per_sample = 5, .peak_flops = 1000});
  throughput.add(10, 300);
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
  const Throughput::Rates rates = throughput.measure();
  const double samples = 10.0 * fabric.world_size();
  EXPECT_LE(rates.samples_per_second, samples / 0.01);
  EXPECT_GE(rates.samples_per_second,
            samples / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  EXPECT_DOUBLE_EQ(rates.tokens_per_second, 30 * rates.samples_per_second);
  EXPECT_DOUBLE_EQ(rates.flop_utilization.value(), 5 * rates.samples_per_second / 1000 / fabric.world_size());
  EXPECT_EQ(throughput.measure().samples_per_second, 0);
  EXPECT_FALSE(Throughput(fabric).measure().flop_utilization);
}

TEST(Schedulers, StandStillOnASkippedStepAndResumeFromACheckpoint) {
  Options options = job_options();
  options.non_finite_loss = "skip";
  auto fabric = launch(options);
  auto model = fabric.setup(make_mlp());
  auto optimizer = fabric.setup(torch::optim::Adam(model->parameters(), 0.1));
  lr::Scheduler scheduler(optimizer, lr::linear(10));
  const auto rate_after = [&](std::initializer_list<double> factors) {
    for (const double factor : factors) {
      optimizer.zero_grad();
      fabric.backward(loss_of(model, own_rows(fabric, joined_batch(fabric, 0))) * factor);
      optimizer.step();
    }
    scheduler.step();
    return scheduler.rate();
  };
  EXPECT_DOUBLE_EQ(rate_after({1}), 0.09);
  EXPECT_DOUBLE_EQ(rate_after({NAN}), 0.09);
  EXPECT_DOUBLE_EQ(rate_after({1, NAN}), 0.08) << "one that is stepped by the epoch goes on";

  const SharedFolder folder(fabric);
  const State state{{"optimizer", optimizer}, {"scheduler", scheduler}};
  fabric.save(folder / "saved", state);
  scheduler = lr::Scheduler(optimizer, lr::linear(10));
  rate_after({1});
  fabric.load(folder / "saved", state);
  EXPECT_DOUBLE_EQ(scheduler.rate(), 0.08);
  EXPECT_DOUBLE_EQ(rate_after({1}), 0.07);
}

}  // namespace
}  // namespace heddle::testing
