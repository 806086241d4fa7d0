#include <sstream>

#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

namespace heddle::testing {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;

struct AnyStrategy : ::testing::Test {
  Fabric fabric = launch_job();
  Module<nn::SequentialImpl> model = fabric.setup(make_mlp(), kSmallBuckets);
  Batch joined = joined_batch(fabric, 0);
  Batch own = own_rows(fabric, joined);
};

TEST_F(AnyStrategy, TheFullParameterScopeReadsWritesSavesAndLoads) {
  const auto other = make_mlp(2);
  std::stringstream saved;
  fabric.with_full_parameters(model, [&] {
    torch::save(model.unwrap(), saved);
    const torch::NoGradGuard no_grad;
    if (!fabric.is_global_zero()) return;
    for (std::size_t i = 0; i < 6; ++i) model->parameters()[i].copy_(other->parameters()[i]);
    EXPECT_TRUE(near(model(fabric.to_device(joined.data)), make_mlp(2)->forward(joined.data))) << "evaluated alone";
  });
  EXPECT_TRUE(all_near(weights_of(fabric, model), other->parameters(), 0));

  fabric.with_full_parameters(model, [&] {
    auto bare = model.unwrap();
    if (fabric.is_global_zero()) torch::load(bare, saved);
  });
  auto optimizer = fabric.setup(optim::SGD(model->parameters(), 0.1));
  fabric.backward(loss_of(model, own));
  optimizer.step();
  auto plain = make_mlp();
  loss_of(plain, joined).backward();
  optim::SGD(plain->parameters(), 0.1).step();
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters()));
}

TEST_F(AnyStrategy, AnExceptionInTheScopeReachesEveryRank) {
  const auto fail = [&] {
    if (fabric.is_global_zero()) throw std::runtime_error("no such file");
  };
  EXPECT_TRUE(throws<std::runtime_error>([&] { fabric.with_full_parameters(model, fail); }, {"no such file"}));
  EXPECT_TRUE(all_near(weights_of(fabric, model), make_mlp()->parameters(), 0));
}

/// Goes over its weights a second time, as GPT-2's constructor does, and reads them.
struct Reinitialised : nn::Module {
  explicit Reinitialised(std::int64_t width = 12, int depth = 4) {
    for (int i = 0; i < depth; ++i) layers->push_back(nn::Linear(width, width));
    const torch::NoGradGuard no_grad;
    for (auto& parameter : parameters()) parameter.normal_(0, parameter.abs().max().item<double>());
  }
  torch::Tensor forward(const torch::Tensor& x) { return layers->forward(x); }
  torch::Tensor table = register_buffer("table", torch::randn({50, 9}));
  nn::Sequential layers = register_module("layers", nn::Sequential());
};

TEST_F(AnyStrategy, ABuilderGivesTheValuesOfAPlainBuildOnRankZero) {
  fabric.seed(9);
  const auto built = fabric.setup([] { return Reinitialised(); }, kSmallBuckets);
  const auto draws = fabric.all_gather(torch::rand({}));
  torch::manual_seed(9);
  const Reinitialised plain;
  EXPECT_TRUE(all_near(weights_of(fabric, built), plain.parameters(), 0));
  EXPECT_TRUE(all_near(built->buffers(), plain.buffers(), 0));
  EXPECT_TRUE(near(draws[0], torch::rand({}), 0));
  EXPECT_EQ(std::get<0>(at::_unique(draws)).numel(), fabric.world_size()) << "ranks keep their own streams";
}

struct Recurrent : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return head(std::get<0>(lstm(x.view({-1, 3, 2}))).select(1, 2)); }
  nn::LSTM lstm = register_module("lstm", nn::LSTM(nn::LSTMOptions(2, 5).num_layers(2).batch_first(true)));
  nn::Linear head = register_module("head", nn::Linear(5, 3));
};

HEDDLE_NEEDS(Recurrents, kNoTestDevice);

TEST(Recurrents, TrainAsInOneProcess) {
  auto fabric = launch_job();
  torch::manual_seed(3);
  auto plain = std::make_shared<Recurrent>();
  optim::SGD plain_optimizer(plain->parameters(), 0.5);
  torch::manual_seed(3);
  auto model = fabric.setup(Recurrent(), kSmallBuckets);
  auto optimizer = fabric.setup(optim::SGD(model->parameters(), 0.5));
  for (int step = 0; step < 3; ++step) {
    plain_optimizer.zero_grad();
    loss_of(plain, joined_batch(fabric, step)).backward();
    plain_optimizer.step();
    optimizer.zero_grad();
    fabric.backward(loss_of(model, own_rows(fabric, joined_batch(fabric, step))));
    optimizer.step();
  }
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters()));
}

TEST_F(AnyStrategy, EvaluationCountsEachSampleOnceWhenARankRunsOutEarly) {
  const auto inputs = joined_batch(fabric, 1, 101).data.narrow(0, 0, 13);
  const c10::InferenceMode inference;
  auto total = torch::zeros({3});
  for (auto& batch : fabric.setup_dataloader<torch::data::samplers::SequentialSampler>(
           torch::data::datasets::TensorDataset(inputs), 1)) {
    total += model(batch[0].data).cpu();
  }
  EXPECT_TRUE(near(fabric.all_reduce(total, Reduce::kSum), make_mlp()->forward(inputs).sum(0)));
}

using ShardedState = AnyStrategy;
HEDDLE_NEEDS(ShardedState, kShardedState);

TEST_F(ShardedState, IsDividedAmongTheRanksAndLivesWhereTheStrategySays) {
  const auto layer = fabric.setup(nn::Linear(100, 101));
  auto optimizer = fabric.setup(optim::Adam(layer->parameters()));
  fabric.backward(layer(torch::ones({1, 100}, fabric.device())).sum());
  optimizer.step();
  const bool offloads = fabric.strategy().name().ends_with("offload");
  std::int64_t elements = 0;
  for (const auto& [key, state] : optimizer.state()) {
    const auto& moment = dynamic_cast<optim::AdamParamState&>(*state).exp_avg();
    EXPECT_EQ(moment.device(), offloads ? torch::Device(torch::kCPU) : fabric.device());
    elements += moment.numel();
  }
  const int shards = job_options().shard_size.value_or(fabric.world_size());
  EXPECT_LE(elements, (10201 / shards) + 64);
  EXPECT_EQ(fabric.all_reduce(elements, Reduce::kSum), 10201 * fabric.world_size() / shards);
  std::stringstream file;
  EXPECT_TRUE(throws<UsageError>([&] { torch::save(optimizer, file); }, {"shard"}));
}

TEST_F(ShardedState, RefusesOptimizersThatNeedWholeParameters) {
  struct Custom : optim::SGD {
    using SGD::SGD;
  };
  EXPECT_TRUE(
      throws<UsageError>([&] { std::ignore = fabric.setup(optim::LBFGS(model->parameters()), {.elementwise = true}); },
                         {"LBFGS", "dot products"}));
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.setup(Custom(model->parameters(), 0.1)); },
                                 {".elementwise = true"}));
}

using ShardedGradients = AnyStrategy;
HEDDLE_NEEDS(ShardedGradients, kShardedGradients);

TEST_F(ShardedGradients, CannotBeReadButCanBeZeroedInEveryWay) {
  auto optimizer = fabric.setup(optim::SGD(model->parameters(), 0.1));
  optim::Optimizer& base = optimizer;
  for (const std::function<void()>& zero : std::initializer_list<std::function<void()>>{
           [&] { base.zero_grad(); }, [&] { base.zero_grad(false); }, [&] { model.unwrap()->zero_grad(false); }}) {
    fabric.backward(loss_of(model, own));
    EXPECT_TRUE(throws<UsageError>([&] { std::ignore = model->parameters()[0].grad().norm(); }, {"clip_gradients"}));
    EXPECT_TRUE(throws<UsageError>([&] { nn::utils::clip_grad_norm_(model->parameters(), 1); }, {"clip_gradients"}));
    zero();
    optimizer.step();
    EXPECT_TRUE(all_near(weights_of(fabric, model), make_mlp()->parameters(), 0));
  }
}

using ShardedParameters = AnyStrategy;
HEDDLE_NEEDS(ShardedParameters, kShardedParameters);

TEST_F(ShardedParameters, ThrowWhenTouchedWhileReleased) {
  std::ignore = model(own.data);
  const auto weight = model->parameters()[0];
  EXPECT_EQ(weight.sizes(), (torch::IntArrayRef{9, 6}));
  std::stringstream file;
  for (const std::function<void()>& touch : std::initializer_list<std::function<void()>>{
           [&] { std::ignore = weight.t().sum(); }, [&] { std::ignore = weight.data_ptr(); }, [&] { file << weight; },
           [&] { torch::save(model.unwrap(), file); }, [&] { weight.detach().zero_(); }}) {
    EXPECT_TRUE(throws<std::exception>(touch, {"\"0.weight\"", "with_full_parameters"}));
  }
  EXPECT_TRUE(
      throws<UsageError>([&] { model.call([&](nn::Module&) { weight.detach().mul_(2); }); }, {"would be lost"}));
}

TEST_F(ShardedParameters, AreServedToARankThatEvaluatesAlone) {
  if (fabric.is_global_zero()) {
    EXPECT_TRUE(near(model(fabric.to_device(joined.data)), make_mlp()->forward(joined.data)));
  }
  fabric.barrier();
}

TEST_F(ShardedParameters, AGraphFromBeforeAStepIsRefusedUnderMixedPrecision) {
  auto mixed = launch_job("bf16-mixed");
  const auto network = mixed.setup(make_mlp());
  auto optimizer = mixed.setup(optim::SGD(network->parameters(), 0.1));
  const auto loss = loss_of(network, own);
  mixed.backward(loss, {.retain_graph = true});
  optimizer.step();
  EXPECT_TRUE(throws<c10::Error>([&] { mixed.backward(loss); }, {"inplace"}));
}

HEDDLE_NEEDS(ShardedMemory, kShardedParameters, kSeveralRanks, kCpu);

TEST(ShardedMemory, NoRankHoldsTheModelWhileBuildingOrAfterAMixedPrecisionForward) {
  constexpr std::int64_t kLayerBytes = 4 * 128 * 128;
  constexpr std::int64_t kLayers = 48;
  auto fabric = launch_job("bf16-mixed");
  const auto start_counting = [&] { return fabric.reset_peak_memory(), fabric.memory().allocated; };
  const std::int64_t share = kLayers * kLayerBytes / job_options().shard_size.value_or(fabric.world_size());
  std::size_t before = start_counting();
  const auto model = fabric.setup([] { return Reinitialised(128, kLayers); }, {.bucket_bytes = kLayerBytes});
  EXPECT_LT(fabric.memory().peak - before, share + (6 * kLayerBytes));

  for (int pass = 0; pass < 2; ++pass) {  // the second prefetches
    before = start_counting();
    const auto output = model(torch::ones({1, 128}));
    EXPECT_LT(fabric.memory().peak - before, 3 * kLayerBytes)
        << "two units in 16 bits, and what they are gathered from";
    EXPECT_LT(fabric.memory().allocated, before + (kLayerBytes / 2)) << "the graph keeps no cast of a weight";
    fabric.backward(output.sum());
  }
}

}  // namespace
}  // namespace heddle::testing
