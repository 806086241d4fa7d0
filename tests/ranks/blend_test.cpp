// blend_weights against the same arithmetic on plain models.

#include "step/runtime.h"
#include "support/divided_mlp.h"
#include "support/notices.h"
#include "support/training.h"

namespace heddle::testing::blend {
namespace {

using torch::Tensor;

void blend_plainly(const torch::nn::Sequential& from, const torch::nn::Sequential& to, double fraction) {
  const torch::NoGradGuard no_grad;
  for (const auto& item : to->named_parameters()) item->add_(fraction * (from->named_parameters()[item.key()] - *item));
}

/// A weight under two names, and a buffer of each kind.
struct Tied : torch::nn::Module {
  explicit Tied(float value, bool is_tied = true) {
    const Tensor weight = register_parameter("first", torch::full({5, 8}, value));
    register_parameter("second", is_tied ? weight : weight.detach().clone());
    register_buffer("mean", torch::full({2}, value));
    register_buffer("mask", torch::tensor({0.F, -INFINITY}));
    register_buffer("count", torch::full({}, value, torch::kLong));
  }
};

struct Blends : ::testing::Test {
  void train(const Batch& own) {
    optimizer.zero_grad();
    fabric.backward(loss_of(online, own));
    optimizer.step();
  }

  void train_plainly(int step) {
    plain_optimizer.zero_grad();
    loss_of(plain_online, joined_batch(fabric, step)).backward();
    plain_optimizer.step();
    blend_plainly(plain_online, plain_average, 0.25);
  }

  [[nodiscard]] bool shards_parameters() const {
    return detail::Runtime::of(fabric).config.sharding.shards_parameters();
  }
  [[nodiscard]] std::uint64_t transfers() const {
    const Mesh& mesh = detail::Runtime::of(fabric).mesh;
    std::uint64_t sum = 0;
    for (const auto& group : {mesh.data, mesh.tensor})
      sum += group->size() > 1 ? group->agreement().monitor()->transfers() : 0;
    return sum;
  }

  Fabric fabric = launch_job();
  Module<torch::nn::SequentialImpl> online = fabric.setup(make_divided_mlp(1), kSmallBuckets);
  Optimizer<torch::optim::SGD> optimizer = fabric.setup(torch::optim::SGD(online->parameters(), 0.1));
  torch::nn::Sequential plain_online = make_divided_mlp(1);
  torch::nn::Sequential plain_average = make_divided_mlp(2);
  torch::optim::SGD plain_optimizer{plain_online->parameters(), 0.1};
};

HEDDLE_NEEDS(Blends, kWithOrWithoutTensorParallel);

TEST_F(Blends, MoveNoDataBetweenModelsThatAreSetUpAlike) {
  const auto average = fabric.setup(make_divided_mlp(2), kSmallBuckets);
  const Tensor input = joined_batch(fabric, 0).data;
  for (int step = 0; step < 5; ++step) {
    train(own_rows(fabric, joined_batch(fabric, step)));
    const std::uint64_t before = transfers();
    fabric.blend_weights(online, average, 0.25);
    EXPECT_EQ(transfers(), before) << step;
    train_plainly(step);
    const torch::NoGradGuard no_grad;
    EXPECT_TRUE(near(average(fabric.to_device(input)), plain_average->forward(input))) << step;
  }
  EXPECT_TRUE(all_near(weights_of(fabric, average), plain_average->parameters()));
  EXPECT_TRUE(all_near(weights_of(fabric, online), plain_online->parameters()));
}

TEST_F(Blends, WaitForARankThatStillEvaluatesTheTarget) {
  const auto average = fabric.setup(make_divided_mlp(2), kSmallBuckets);
  const Tensor input = joined_batch(fabric, 0).data;
  const torch::NoGradGuard no_grad;
  if (fabric.data_rank() == 0) {
    EXPECT_TRUE(near(average(fabric.to_device(input)), plain_average->forward(input)));
  }
  fabric.blend_weights(online, average, 1);
  EXPECT_TRUE(all_near(weights_of(fabric, average), plain_online->parameters(), 0));
}

TEST_F(Blends, ReachAParameterThatOneRankHasGivenNewData) {
  const auto average = fabric.setup(make_divided_mlp(2), kSmallBuckets);
  if (fabric.data_rank() == fabric.data_size() - 1 && fabric.data_size() == fabric.world_size())
    average->parameters()[0].set_data(fabric.to_device(plain_average->parameters()[0].detach().clone()));
  fabric.blend_weights(online, average, 0.25);
  blend_plainly(plain_online, plain_average, 0.25);
  const Tensor input = joined_batch(fabric, 0).data;
  EXPECT_TRUE(near(average(fabric.to_device(input)), plain_average->forward(input)));
  fabric.barrier();  // the others need one gather more than that rank
}

TEST_F(Blends, AreRightBetweenAnyTwoLayouts) {
  const auto in_one_bucket = fabric.setup(make_divided_mlp(2));
  auto in_doubles = make_divided_mlp(2);
  in_doubles->to(torch::kDouble);
  const std::string notices = notices_of(fabric, [&] {
    for (int i = 0; i < 2; ++i) {
      fabric.blend_weights(online, in_one_bucket, 0.25);
      fabric.blend_weights(online, in_doubles, 0.25);
      blend_plainly(plain_online, plain_average, 0.25);
    }
  });
  if (shards_parameters() && detail::Runtime::of(fabric).mesh.shard->size() > 1) {
    EXPECT_TRUE(is_one_notice(notices, {"blend_test.cpp", "sharded differently"}));
  } else {
    EXPECT_EQ(notices, "");
  }
  EXPECT_TRUE(all_near(weights_of(fabric, in_one_bucket), plain_average->parameters()));
  EXPECT_TRUE(all_near(in_doubles->parameters(), plain_average->parameters()));

  // Into a model that goes on training, as Lookahead does.
  fabric.blend_weights(in_doubles, online, 0.5);
  blend_plainly(plain_average, plain_online, 0.5);
  train(own_rows(fabric, joined_batch(fabric, 0)));
  train_plainly(0);
  EXPECT_TRUE(all_near(weights_of(fabric, online), plain_online->parameters()));
}

TEST_F(Blends, MoveATiedWeightOnceBlendFloatingBuffersAndCopyTheOthers) {
  const auto from = fabric.setup(Tied(8));
  const auto to = fabric.setup(Tied(4));
  fabric.blend_weights(from, to, 0.25);
  EXPECT_TRUE(all_near(weights_of(fabric, to), {torch::full({5, 8}, 5), torch::full({5, 8}, 5)}, 0));
  EXPECT_TRUE(near(to->named_buffers()["mean"], torch::full({2}, 5), 0));
  EXPECT_TRUE(to->named_buffers()["mask"].cpu().equal(torch::tensor({0.F, -INFINITY})));
  EXPECT_EQ(to->named_buffers()["count"].item<std::int64_t>(), 8);

  const Tied untied(0, /*is_tied=*/false);
  fabric.blend_weights(from, untied, 0.25);
  EXPECT_TRUE(all_near(untied.parameters(), {torch::full({5, 8}, 2), torch::full({5, 8}, 2)}, 0));
  EXPECT_TRUE(
      throws<UsageError>([&] { fabric.blend_weights(untied, to, 0.5); }, {"\"first\" and \"second\" are tied"}));
}

TEST_F(Blends, NameWhatIsWrong) {
  for (const double fraction : {-0.1, 1.5, double{NAN}})
    EXPECT_TRUE(throws<UsageError>([&] { fabric.blend_weights(online, plain_average, fraction); }, {"from 0 to 1"}));
  EXPECT_TRUE(throws<UsageError>([&] { fabric.blend_weights(online, Tied(1), 0.5); },
                                 {"[blend_weights]", "only the target has first", "only the source has 0.weight"}));
  EXPECT_TRUE(throws<UsageError>([&] { fabric.blend_weights(online, torch::nn::Linear(nullptr), 0.5); }, {"empty"}));
  plain_average->to(torch::kBFloat16);
  const auto blend_by = [&](double fraction) {
    return notices_of(fabric, [&] { fabric.blend_weights(online, plain_average, fraction); });
  };
  EXPECT_EQ(blend_by(0.1), "");
  EXPECT_TRUE(is_one_notice(blend_by(0.001), {"BFloat16 rounds away"}));
  EXPECT_EQ(blend_by(0.001), "");
}

TEST_F(Blends, ArePartOfAPlanAndOfNoDryRun) {
  const auto average = fabric.setup(make_divided_mlp(2), kSmallBuckets);
  const Tied from(8);
  const Tied to(0);
  const auto compiled = fabric.compile(
      [&](const Batch& own) {
        train(own);
        fabric.blend_weights(online, average, 0.25);
        fabric.blend_weights(from, to, 0.5);
      },
      {.strict = !shards_parameters() && fabric.data_size() == fabric.world_size()});
  for (int step = 0; step < 7; ++step) {
    compiled(own_rows(fabric, joined_batch(fabric, step)));
    train_plainly(step);
  }
  EXPECT_TRUE(all_near(weights_of(fabric, average), plain_average->parameters()));
  EXPECT_TRUE(near(to.named_buffers()["mean"], torch::full({2}, 8 - (8.0 / 128))));
  EXPECT_TRUE(near(to.named_parameters()["second"], torch::full({5, 8}, 8 - (8.0 / 128))));
}

}  // namespace
}  // namespace heddle::testing::blend
