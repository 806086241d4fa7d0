#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

namespace heddle::testing {
namespace {

namespace optim = torch::optim;
using Tensors = std::vector<torch::Tensor>;

/// Takes steps of one length, so it is not elementwise.
struct NormalizedSgd : optim::Optimizer {
  explicit NormalizedSgd(const Tensors& parameters) : Optimizer(parameters, std::make_unique<optim::SGDOptions>(0.1)) {}

  torch::Tensor step(LossClosure closure = nullptr) override {
    auto loss = closure ? closure() : torch::Tensor();
    const torch::NoGradGuard no_grad;
    for (auto& parameter : param_groups()[0].params()) parameter -= 0.1 * parameter.grad() / parameter.grad().norm();
    ++steps;
    return loss;
  }

  int steps = 0;
};

/// Derives from a fused optimizer, whose kernel must not replace this step.
struct DoubleAdam : optim::Adam {
  using Adam::Adam;
  torch::Tensor step(LossClosure /*closure*/ = nullptr) override {
    Adam::step();
    return Adam::step();
  }
};

template <class Make>
void expect_parity_through_closures(Precision precision, const Make& make, double tolerance) {
  auto fabric = launch_job(precision);
  const auto dtype = precision == "64-true" ? torch::kDouble : torch::kFloat;
  auto plain = make_mlp();
  plain->to(dtype);
  auto plain_optimizer = make(plain->parameters());
  auto model = fabric.setup(make_mlp());
  auto optimizer = fabric.setup(make(model->parameters()));
  optim::Optimizer& base = optimizer;
  for (int step = 0; step < 2; ++step) {
    const Batch joined = joined_batch(fabric, step, 16);
    const auto plain_closure = [&] {
      plain_optimizer.zero_grad();
      auto loss = loss_of(plain, {joined.data.to(dtype), joined.target});
      loss.backward();
      return loss;
    };
    const auto closure = [&] {
      base.zero_grad();
      auto loss = loss_of(model, own_rows(fabric, joined));
      fabric.backward(loss);
      return loss;
    };
    EXPECT_TRUE(near(base.step(closure), plain_optimizer.step(plain_closure), tolerance));
  }
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters(), tolerance));
}

HEDDLE_NEEDS(WholeOptimizers, kWholeOptimizers);

TEST(WholeOptimizers, LbfgsSearchesTheSameLineOnEveryRank) {
  const auto options = optim::LBFGSOptions(1).max_iter(4).line_search_fn("strong_wolfe");
  expect_parity_through_closures("64-true", [&](const Tensors& p) { return optim::LBFGS(p, options); }, 1e-8);
}

TEST(WholeOptimizers, AUserWrittenOneRunsItsOwnStep) {
  expect_parity_through_closures("32-true", [](const Tensors& p) { return NormalizedSgd(p); }, 1e-5);
}

TEST(WholeOptimizers, OneThatTakesClosuresRetriesAfterAnOverflow) {
  auto fabric = launch_job("16-mixed");
  auto model = fabric.setup(make_mlp());
  auto optimizer = fabric.setup(NormalizedSgd(model->parameters()));
  int evaluations = 0;
  optimizer.step([&] {
    ++evaluations;
    auto loss = 100 * loss_of(model, own_rows(fabric, joined_batch(fabric, 0)));
    fabric.backward(loss);
    return loss;
  });
  EXPECT_GT(evaluations, 1);
  EXPECT_EQ(optimizer.steps, 1);
  EXPECT_NEAR((weights_of(fabric, model)[0].cpu() - make_mlp()->parameters()[0]).norm().item<double>(), 0.1, 1e-5);
}

TEST(Optimizers, AClosuresLossIsTheMeanOverRanks) {
  expect_parity_through_closures("32-true", [](const Tensors& p) { return optim::Adam(p, 0.01); }, 1e-5);
}

TEST(Optimizers, ASubclassOfAdamAndASchedulerKeepWorking) {
  auto fabric = launch_job();
  auto plain = make_mlp();
  DoubleAdam plain_optimizer(plain->parameters(), 0.01);
  optim::StepLR plain_scheduler(plain_optimizer, 1, 0.5);
  auto model = fabric.setup(make_mlp());
  auto optimizer = fabric.setup(DoubleAdam(model->parameters(), 0.01), {.elementwise = true});
  optim::StepLR scheduler(optimizer, 1, 0.5);
  for (int step = 0; step < 4; ++step) {
    plain_optimizer.zero_grad();
    loss_of(plain, joined_batch(fabric, step)).backward();
    plain_optimizer.step();
    plain_scheduler.step();
    optimizer.zero_grad();
    fabric.backward(loss_of(model, own_rows(fabric, joined_batch(fabric, step))));
    optimizer.step();
    scheduler.step();
  }
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters()));
}

TEST(Optimizers, OneBuiltBeforeItsModelWasMovedAndCastFollowsIt) {
  auto fabric = launch_job("64-true");
  auto bare = make_mlp();
  optim::Adagrad early(bare->parameters(), 0.1);
  auto model = fabric.setup(bare);
  auto optimizer = fabric.setup(std::move(early));
  const Batch joined = joined_batch(fabric, 0);
  fabric.backward(loss_of(model, own_rows(fabric, joined)));
  optimizer.step();

  auto plain = make_mlp();
  plain->to(torch::kDouble);
  loss_of(plain, {joined.data.to(torch::kDouble), joined.target}).backward();
  optim::Adagrad(plain->parameters(), 0.1).step();
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters(), 1e-12));
}

}  // namespace
}  // namespace heddle::testing
