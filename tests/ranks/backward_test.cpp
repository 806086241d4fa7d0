#include "support/expect.h"
#include "support/job.h"
#include "support/notices.h"
#include "support/training.h"

namespace heddle::testing {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;

struct Backward : ::testing::Test {
  Fabric fabric = launch_job();
  Module<nn::SequentialImpl> model = fabric.setup(make_mlp(), kSmallBuckets);
  Optimizer<optim::SGD> optimizer = fabric.setup(optim::SGD(model->parameters(), 0.1));
  Batch joined = joined_batch(fabric, 0);
  Batch own = own_rows(fabric, joined);

  void expect_one_plain_step() {
    optimizer.zero_grad();
    fabric.backward(loss_of(model, own));
    optimizer.step();
    auto plain = make_mlp();
    loss_of(plain, joined).backward();
    optim::SGD(plain->parameters(), 0.1).step();
    EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters()));
  }
};

TEST_F(Backward, OnTheLossItselfThrows) {
  EXPECT_TRUE(throws<UsageError>([&] { loss_of(model, own).backward(); }, {"fabric.backward(loss)", "\"4."}));
  expect_one_plain_step();
}

TEST_F(Backward, RefusesALossThatIsNoScalarOrHasNoGraph) {
  EXPECT_TRUE(throws<UsageError>([&] { fabric.backward(model(own.data)); }, {"Float[4, 3]", "mean()"}));
  EXPECT_TRUE(throws<UsageError>([&] { fabric.backward(loss_of(model, own).detach()); }, {"detached"}));
  expect_one_plain_step();
}

TEST_F(Backward, StepAfterAnUnsyncedPassThrows) {
  fabric.backward(loss_of(model, own), {.sync = false});
  EXPECT_TRUE(throws<UsageError>([&] { optimizer.step(); }, {"sync = false"}));
  expect_one_plain_step();
}

TEST_F(Backward, AnExceptionHalfwayLeavesTheJobUsable) {
  const auto input = own.data.clone().requires_grad_();
  input.register_hook([](const torch::Tensor&) { throw std::runtime_error("from a hook"); });
  EXPECT_TRUE(throws<std::runtime_error>([&] { fabric.backward(model(input).sum()); }, {"from a hook"}));
  expect_one_plain_step();
}

TEST_F(Backward, RetainsTheGraphOnRequest) {
  const auto half = loss_of(model, own) / 2;
  fabric.backward(half, {.retain_graph = true});
  fabric.backward(half);
  optimizer.step();
  auto plain = make_mlp();
  loss_of(plain, joined).backward();
  optim::SGD(plain->parameters(), 0.1).step();
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters()));
}

TEST_F(Backward, ARankWithAConstantLossContributesZero) {
  fabric.backward(fabric.is_global_zero() ? loss_of(model, own) : torch::zeros({}));
  optimizer.step();
  auto plain = make_mlp();
  (loss_of(plain, {joined.data.narrow(0, 0, 4), joined.target.narrow(0, 0, 4)}) / fabric.world_size()).backward();
  optim::SGD(plain->parameters(), 0.1).step();
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters()));
}

TEST_F(Backward, BuffersFollowRankZeroAndOpenGraphsSurviveIt) {
  const auto build = [] { return nn::Sequential(nn::BatchNorm1d(6)); };
  auto plain = build();
  auto normalizer = fabric.setup(build());
  const auto pending = normalizer(own.data).square().mean();
  fabric.backward(loss_of(model, own));
  plain->forward(joined.data.narrow(0, 0, 4));
  EXPECT_TRUE(all_near(normalizer->buffers(), plain->buffers()));
  EXPECT_NO_THROW(fabric.backward(pending));
}

TEST_F(Backward, BuffersStayLocalOnRequest) {
  auto normalizer = fabric.setup(nn::BatchNorm1d(6), {.sync_buffers = false});
  fabric.backward(normalizer(own.data).square().mean());
  EXPECT_TRUE(near(normalizer.unwrap()->running_mean, 0.1 * own.data.mean(0)));
}

HEDDLE_NEEDS(Backward.BuffersOfDifferentShapesStayLocalAndAreNamedOnce, kSeveralRanks);

TEST_F(Backward, BuffersOfDifferentShapesStayLocalAndAreNamedOnce) {
  const auto holder = fabric.setup(nn::BatchNorm1d(6));
  const auto& norm = holder.unwrap();
  const int rank = fabric.global_rank();
  const auto ranked = [&](torch::IntArrayRef sizes) { return torch::full(sizes, 1.0 + rank, fabric.device()); };
  const auto loop = [&] {
    // As many elements in another shape, then more of them.
    for (const auto& cache : {rank == 0 ? ranked({2, 3}) : ranked({3, 2}), ranked({rank + 1})}) {
      norm->running_var.set_data(cache.clone());
      norm->running_mean.copy_(ranked({6}));
      fabric.backward(loss_of(model, own));
      EXPECT_TRUE(near(norm->running_mean, torch::ones({6}), 0));
      fabric.with_full_parameters(holder, [] {});
      EXPECT_TRUE(near(norm->running_var, cache, 0));
    }
  };
  EXPECT_TRUE(
      is_one_notice(notices_of(fabric, loop), {"\"running_var\" is Float[2, 3]", "Float[3, 2]", "sync_buffers"}));
}

HEDDLE_NEEDS(Backward.BuffersMayBeBuiltInDifferentShapesOnRequest, kSeveralRanks);

TEST_F(Backward, BuffersMayBeBuiltInDifferentShapesOnRequest) {
  const auto bank = torch::full({fabric.global_rank() + 1}, 1.0 + fabric.global_rank());
  const auto build = [&] {
    nn::Linear layer(2, 2);
    layer->register_buffer("bank", bank.clone());
    return layer;
  };
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.setup(build()); }, {"\"bank\"", "sync_buffers"}));
  EXPECT_TRUE(near(fabric.setup(build(), {.sync_buffers = false})->buffers()[0], bank, 0));
}

TEST_F(Backward, MaskedMeanOfNothingIsZero) {
  const auto values = torch::full({2, 3}, NAN, fabric.device()).requires_grad_();
  const auto mean = fabric.masked_mean(values, torch::zeros({2, 1}, torch::kLong));
  EXPECT_EQ(mean.item<double>(), 0);
  EXPECT_TRUE(near(torch::autograd::grad({mean}, {values})[0], torch::zeros({2, 3}), 0));
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.masked_mean(values[0], torch::ones({3, 1})); },
                                 {"Float[3]", "Float[3, 1]"}));
}

TEST_F(Backward, ClippingNeedsExactlyOnePositiveLimit) {
  for (const ClipOptions& options : {ClipOptions{}, ClipOptions{1.0, 1.0}, ClipOptions{.max_norm = -1.0}}) {
    EXPECT_TRUE(throws<UsageError>([&] { fabric.clip_gradients(optimizer, options); }, {"max_norm"}));
  }
}

HEDDLE_NEEDS(Backward.RefusesAParameterWhoseHookWasReplaced, kSeveralRanks);

TEST_F(Backward, RefusesAParameterWhoseHookWasReplaced) {
  torch::autograd::impl::set_post_acc_grad_hooks(model->parameters()[1], nullptr);
  EXPECT_TRUE(throws<UsageError>([&] { fabric.backward(loss_of(model, own)); }, {"replaced", "\"0.bias\""}));
}

using FullGradients = Backward;
HEDDLE_NEEDS(FullGradients, kWholeGradients);

TEST_F(FullGradients, AreAveragesAndKeepTheirValueWhenHeld) {
  auto plain = make_mlp();
  loss_of(plain, joined).backward();
  fabric.backward(loss_of(model, own));
  const auto held = gradients_of(model->parameters());
  EXPECT_TRUE(all_near(held, gradients_of(plain->parameters()), 1e-6));
  optimizer.zero_grad();
  fabric.backward(3 * loss_of(model, own));
  EXPECT_TRUE(all_near(held, gradients_of(plain->parameters()), 1e-6));
}

TEST_F(FullGradients, StayLocalUntilSynced) {
  auto plain = make_mlp();
  loss_of(plain, {own.data.cpu(), own.target.cpu()}).backward();
  fabric.backward(loss_of(model, own), {.sync = false});
  EXPECT_TRUE(all_near(gradients_of(model->parameters()), gradients_of(plain->parameters()), 1e-6));
}

}  // namespace
}  // namespace heddle::testing
