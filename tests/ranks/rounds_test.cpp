#include "step/runtime.h"
#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

namespace heddle::testing {
namespace {

/// Residual layers that each fill one bucket, and a buffer.
struct Tower : torch::nn::Module {
  static constexpr std::size_t kLayerBytes = sizeof(float) * 6 * 6;

  explicit Tower(int depth) {
    const auto generator = at::detail::createCPUGenerator(5);
    for (int i = 0; i < depth; ++i)
      weights.push_back(register_parameter("w" + std::to_string(i), torch::randn({6, 6}, generator) / depth));
    register_buffer("constant", torch::ones({3}));
  }

  torch::Tensor forward(torch::Tensor x) {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const auto layer = [&weight = weights[i]](const torch::Tensor& input) { return input.mm(weight).tanh(); };
      x = x + (recomputes ? recompute(layer, x) : layer(x));
      if (on_gradient && i == weights.size() / 2) x.register_hook([this](const torch::Tensor&) { on_gradient(); });
    }
    return x;
  }

  std::vector<torch::Tensor> weights;
  bool recomputes = false;
  /// Called halfway through backward.
  std::function<void()> on_gradient;
};

/// A tower under Heddle, and the same in a plain loop.
struct TwoTowers {
  explicit TwoTowers(int depth, Precision precision = "32-true")
      : fabric(launch_job(precision)),
        model(fabric.setup(Tower(depth), {.bucket_bytes = Tower::kLayerBytes})),
        plain(std::make_shared<Tower>(depth)) {}

  void step() {
    const Batch joined = joined_batch(fabric, steps++);
    optimizer.zero_grad();
    fabric.backward(loss_of(model, own_rows(fabric, joined)));
    fabric.clip_gradients(optimizer, {.max_norm = 0.5});
    optimizer.step();
    plain_optimizer.zero_grad();
    loss_of(plain, joined).backward();
    torch::nn::utils::clip_grad_norm_(plain->parameters(), 0.5);
    plain_optimizer.step();
  }

  [[nodiscard]] const WaitMonitor& counts() const {
    return *detail::Runtime::of(fabric).mesh.world->agreement().monitor();
  }

  std::uint64_t rounds_of_a_step() {
    const std::uint64_t before = counts().rounds();
    step();
    return counts().rounds() - before;
  }

  ::testing::AssertionResult match() { return all_near(weights_of(fabric, model), plain->parameters()); }

  Fabric fabric;
  Module<Tower> model;
  Optimizer<torch::optim::SGD> optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 0.2));
  std::shared_ptr<Tower> plain;
  torch::optim::SGD plain_optimizer{plain->parameters(), 0.2};
  int steps = 0;
};

HEDDLE_NEEDS(Rounds, kSeveralRanks);

TEST(Rounds, ASteadyStepTakesAtMostFourWhateverTheNumberOfBuckets) {
  std::set<std::uint64_t> counts;
  for (const int depth : {4, 200}) {
    TwoTowers towers(depth);
    ASSERT_EQ(detail::Runtime::of(towers.fabric).models.buckets_of(*towers.model.unwrap()).size(), depth);
    EXPECT_GE(towers.rounds_of_a_step(), towers.fabric.strategy().name().starts_with("fsdp") ? depth : 2)
        << "the count must work";
    towers.step();
    const std::uint64_t transfers = towers.counts().transfers();
    counts.insert(towers.rounds_of_a_step());
    if (towers.fabric.strategy() == "ddp") {
      EXPECT_EQ(towers.counts().transfers() - transfers, depth + (towers.fabric.device().is_cpu() ? 1 : 2))
          << "the buckets, the buffer and a device's loss: no round is disguised as a transfer";
    }
    EXPECT_TRUE(towers.match());
  }
  EXPECT_EQ(counts.size(), 1);
  EXPECT_LE(*counts.rbegin(), 4);
}

TEST(Rounds, LossScalingAddsNone) {
  TwoTowers towers(4, "16-mixed");
  for (int step = 0; step < 8; ++step) towers.step();  // until the scale has come down
  EXPECT_LE(towers.rounds_of_a_step(), 4);
}

TEST(Rounds, AreFewAgainAfterOneRankHasGatheredInAnotherOrder) {
  TwoTowers towers(6);
  for (int step = 0; step < 4; ++step) towers.step();
  towers.model.unwrap()->recomputes = towers.fabric.is_global_zero();
  towers.step();
  towers.model.unwrap()->recomputes = false;
  for (int step = 0; step < 3; ++step) towers.step();
  EXPECT_LE(towers.rounds_of_a_step(), 4);
  EXPECT_TRUE(towers.match());
}

TEST(Rounds, AreFewWhenEachRankKeepsToAPathOfItsOwn) {
  TwoTowers towers(6);
  towers.model.unwrap()->recomputes = towers.fabric.is_global_zero();
  for (int step = 0; step < 2; ++step) towers.step();
  EXPECT_LE(towers.rounds_of_a_step(), 4);
  EXPECT_TRUE(towers.match());
}

TEST(Rounds, EndWithTheCauseWhenARankDropsTheJobAfterItsBackwardThrew) {
  {
    TwoTowers towers(6);
    towers.step();
    if (towers.fabric.global_rank() == 1) {
      towers.model.unwrap()->on_gradient = [] { throw std::runtime_error("the sensor is unplugged"); };
    }
    EXPECT_TRUE(throws<std::runtime_error>([&] { towers.step(); }, {"the sensor is unplugged"}));
  }
  launch_job().barrier();
}

HEDDLE_NEEDS(Rounds.EndWithTheCauseWhenARankDropsTheJobAfterItsBackwardThrew, kCpu);

TEST(Rounds, ACallInTheMiddleOfBackwardLosesNoGradient) {
  TwoTowers towers(6);
  for (int step = 0; step < 3; ++step) towers.step();
  int calls = 0;
  const auto call = [&] { calls += towers.fabric.all_reduce(1, Reduce::kSum); };
  // Rank 0 makes it halfway, and the others before they have filled any bucket.
  if (towers.fabric.is_global_zero()) towers.model.unwrap()->on_gradient = call;
  for (int step = 0; step < 2; ++step) {
    const Batch joined = joined_batch(towers.fabric, step);
    const torch::Tensor loss = loss_of(towers.model, own_rows(towers.fabric, joined));
    if (!towers.fabric.is_global_zero()) loss.register_hook([&](const torch::Tensor&) { call(); });
    towers.optimizer.zero_grad();
    towers.fabric.backward(loss);
    towers.optimizer.step();
    towers.plain_optimizer.zero_grad();
    loss_of(towers.plain, joined).backward();
    towers.plain_optimizer.step();
  }
  EXPECT_EQ(calls, 2 * towers.fabric.world_size());
  EXPECT_TRUE(towers.match());
}

TEST(Rounds, OneRankMayDropAModelWhoseGathersWereForeseen) {
  auto towers = std::make_unique<TwoTowers>(4);
  for (int step = 0; step < 3; ++step) towers->step();
  const Fabric fabric = towers->fabric;
  if (fabric.is_global_zero()) towers.reset();
  EXPECT_EQ(fabric.all_reduce(1, Reduce::kSum), fabric.world_size());
}

TEST(Rounds, ARankThatSkipsItsTransferIsNamedAndItsNextMessageIsNotTakenForData) {
  const auto fabric = launch_job();
  Group& world = *detail::Runtime::of(fabric).mesh.world;
  const torch::Tensor all = torch::full({world.size(), 1000}, 7.0);
  const auto gather_and_go_on = [&] {
    world.agree({"a gather"});
    if (world.rank() != 1) world.all_gather(all, torch::full({1000}, 7.0));
    fabric.barrier();
  };
  EXPECT_TRUE(throws<CommunicationError>(gather_and_go_on, {"rank 1", "before it had sent its data"}));
  EXPECT_TRUE(near(all, torch::full_like(all, 7.0), 0));
  launch_job().barrier();  // so that no rank closes its connections before all have heard
}

TEST(Rounds, ShowASkippedTransferThatNobodyWaitedFor) {
  const auto fabric = launch_job();
  // As with NCCL, whose transfers return before the other ranks have joined them.
  if (fabric.global_rank() != 1)
    detail::Runtime::of(fabric).mesh.world->agreement().monitor()->run(WaitMonitor::Kind::kTransfer, [] {});
  EXPECT_TRUE(throws<CommunicationError>([&] { fabric.barrier(); }, {"rank 1", "before it had sent its data"}));
  launch_job().barrier();
}

}  // namespace
}  // namespace heddle::testing
