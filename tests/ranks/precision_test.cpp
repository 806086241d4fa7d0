#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

namespace heddle::testing {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;

struct Expected {
  const char* precision;
  torch::ScalarType weights;
  torch::ScalarType arithmetic;
  torch::ScalarType outputs;
  double norm_tolerance;    // relative
  double weight_tolerance;  // after a step of length 0.2
};

struct Precisions : ::testing::TestWithParam<Expected> {
  Fabric fabric = launch_job(GetParam().precision);
};

INSTANTIATE_TEST_SUITE_P(
    , Precisions,
    ::testing::Values(Expected{"64-true", torch::kDouble, torch::kDouble, torch::kDouble, 1e-5, 3e-6},
                      Expected{"32-true", torch::kFloat, torch::kFloat, torch::kFloat, 1e-5, 3e-6},
                      Expected{"bf16-mixed", torch::kFloat, torch::kBFloat16, torch::kFloat, 3e-2, 1e-3},
                      Expected{"16-mixed", torch::kFloat, torch::kHalf, torch::kFloat, 5e-3, 2e-4},
                      Expected{"bf16-true", torch::kBFloat16, torch::kBFloat16, torch::kFloat, 3e-2, 4e-3},
                      Expected{"16-true", torch::kHalf, torch::kHalf, torch::kFloat, 5e-3, 5e-4}),
    [](const auto& param) {
      std::string name = param.param.precision;
      std::ranges::replace(name, '-', '_');
      return name;
    });

// It has thousands of collectives. Between two nodes that share a GPU, each takes a time slice.
HEDDLE_NEEDS(Precisions.Learn, kOneNode);
TEST_P(Precisions, Learn) {
  auto model = fabric.setup(make_mlp(), kSmallBuckets);
  auto optimizer = fabric.setup(optim::Adam(model->parameters(), 0.02));
  for (int step = 0; step < 80; ++step) {
    optimizer.zero_grad();
    fabric.backward(loss_of(model, own_rows(fabric, joined_batch(fabric, step, 16))));
    optimizer.step();
  }
  const Batch unseen = fabric.to_device(joined_batch(fabric, 999, 200));
  EXPECT_GT((model(unseen.data).argmax(1) == unseen.target).to(torch::kFloat).mean().item<double>(), 0.9);
}

struct Probe : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    const auto y = layer(x + torch::zeros({2}, x.device()));
    arithmetic = y.scalar_type();
    return y;
  }
  nn::Linear layer = register_module("layer", nn::Linear(2, 2));
  torch::Tensor counter = register_buffer("counter", torch::tensor(100001));
  torch::ScalarType arithmetic = torch::kBool;
};

TEST_P(Precisions, UseTheirDtypesInsideTheModelAlone) {
  auto model = fabric.setup(Probe());
  const auto x = torch::ones({2, 2}, fabric.device());
  EXPECT_EQ(model(x).scalar_type(), GetParam().outputs);
  EXPECT_EQ(model.unwrap()->arithmetic, GetParam().arithmetic);
  EXPECT_EQ(weights_of(fabric, model)[0].scalar_type(), GetParam().weights);
  EXPECT_EQ(model.unwrap()->counter.item<int>(), 100001);
  EXPECT_EQ(torch::mm(x, x).scalar_type(), torch::kFloat);
  EXPECT_EQ(torch::zeros({1}).scalar_type(), torch::kFloat);
}

template <class O>
void expect_clipped_step(Fabric& fabric, const Expected& expected, const auto& make_optimizer) {
  auto plain = make_mlp();
  const Batch joined = joined_batch(fabric, 0, 16);
  loss_of(plain, joined).backward();
  const double norm = nn::utils::clip_grad_norm_(plain->parameters(), 0.1);
  O(make_optimizer(plain->parameters())).step();

  auto model = fabric.setup(make_mlp());
  auto optimizer = fabric.setup(make_optimizer(model->parameters()));
  fabric.backward(loss_of(model, own_rows(fabric, joined)));
  EXPECT_NEAR(fabric.clip_gradients(optimizer, {.max_norm = 0.1}).template item<double>(), norm,
              expected.norm_tolerance * norm);
  optimizer.step();
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters(), expected.weight_tolerance));
}

TEST_P(Precisions, ClipTrueGradientsFusedOrNot) {
  expect_clipped_step<optim::SGD>(fabric, GetParam(), [](const auto& p) { return optim::SGD(p, 2.0); });
  // With this epsilon, the step is in proportion to the gradient.
  expect_clipped_step<optim::RMSprop>(
      fabric, GetParam(), [](const auto& p) { return optim::RMSprop(p, optim::RMSpropOptions(2.0).eps(1)); });
}

// at::linear, unlike nn::Linear, hands the weight itself to autocast, which would cache its cast.
struct DirectLinear : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) const { return torch::linear(x, weight); }
  torch::Tensor weight = register_parameter("weight", torch::ones({1, 1}));
};

TEST(Autocast, MaySpanTheWholeLoop) {
  auto fabric = launch_job("bf16-mixed");
  auto model = fabric.setup(DirectLinear());
  auto optimizer = fabric.setup(optim::SGD(model->parameters(), 0.25));
  const auto one = torch::ones({1, 1}, fabric.device());
  const auto scope = fabric.autocast();
  EXPECT_EQ(torch::mm(one, one).scalar_type(), torch::kBFloat16);
  for (const double expected : {1.0, 0.75, 0.5}) {
    fabric.with_full_parameters(
        model, [&] { EXPECT_EQ(torch::linear(one, model.unwrap()->weight).item<double>(), expected); });
    optimizer.zero_grad();
    const auto output = model(one);
    EXPECT_EQ(output.item<double>(), expected);
    fabric.backward(output.sum());
    optimizer.step();
  }
}

struct LossScaling : ::testing::Test {
  Fabric fabric = launch_job("16-mixed");
  Module<DirectLinear> model = fabric.setup(DirectLinear());
  torch::Tensor one = torch::ones({1, 1}, fabric.device());

  double weight() { return weights_of(fabric, model)[0].item<double>(); }
};

TEST_F(LossScaling, KeepsAGradientThatFp16WouldFlushToZero) {
  auto optimizer = fabric.setup(optim::SGD(model->parameters(), 0x1p28));
  const auto input = one.clone().requires_grad_();
  fabric.backward(model(input).sum() * 0x1p-31, {.sync = false});
  fabric.backward(model(input).sum() * 0x1p-31);
  optimizer.step();
  EXPECT_EQ(weight(), 0.75);
  EXPECT_EQ(input.grad().item<double>(), 0x1p-30) << "other leaves are unscaled too";
}

TEST_F(LossScaling, AnOverflowOnOneRankSkipsTheStepOnAllAndHalvesTheScale) {
  auto optimizer = fabric.setup(optim::Adam(model->parameters(), 0.25));
  const bool last = fabric.global_rank() == fabric.world_size() - 1;
  // 3 times the scale first fits in fp16 at 2^14. Clipping must not hide the overflow.
  for (const bool overflows : {true, true, false}) {
    EXPECT_EQ(weight(), 1);
    optimizer.zero_grad();
    fabric.backward(model(one).sum() * (last ? 3 : 0.5));
    fabric.clip_gradients(optimizer, {.max_value = 1.0});
    optimizer.step();
    EXPECT_EQ(optimizer.step_was_skipped(), overflows);
  }
  EXPECT_NEAR(weight(), 0.75, 1e-6) << "Adam's first step has the length of the learning rate";
}

TEST_F(LossScaling, SkipsOnlyTheOptimizerWhoseGradientsOverflowed) {
  auto other = fabric.setup(DirectLinear());
  auto optimizer = fabric.setup(optim::SGD(model->parameters(), 1.0));
  auto other_optimizer = fabric.setup(optim::SGD(other->parameters(), 1.0));
  fabric.backward((4 * model(one) + 0.25 * other(one)).sum());
  optimizer.step();
  other_optimizer.step();
  EXPECT_TRUE(optimizer.step_was_skipped());
  EXPECT_FALSE(other_optimizer.step_was_skipped());
  EXPECT_EQ(weights_of(fabric, other)[0].item<double>(), 0.75);
}

TEST_F(LossScaling, ComesDownForALoopThatDiscardsOverflowsItself) {
  auto optimizer = fabric.setup(optim::SGD(model->parameters(), 0.25));
  for (const bool finite : {false, false, true}) {
    optimizer.zero_grad();
    fabric.backward(3 * model(one).sum());
    EXPECT_EQ(fabric.clip_gradients(optimizer, {.max_norm = 1.0}).isfinite().item<bool>(), finite);
  }
}

TEST_F(LossScaling, AnOverflowWithNoOptimizerToSkipItIsAnError) {
  EXPECT_TRUE(throws<UsageError>([&] { fabric.backward(3 * model(one).sum()); }, {"no optimizer is set up"}));
}

TEST(Fp16Weights, RefuseAnOptimizerThatWouldDivideByZero) {
  auto fabric = launch_job("16-true");
  const auto model = fabric.setup(make_mlp());
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.setup(optim::RMSprop(model->parameters())); },
                                 {"eps", "bf16-true"}));
}

TEST_F(LossScaling, ALossThatIsAlwaysNanEndsInAnError) {
  auto optimizer = fabric.setup(optim::SGD(model->parameters(), 1.0));
  const auto train = [&] {
    for (int step = 0; step < 40; ++step) {
      optimizer.zero_grad();
      fabric.backward(model(one).sum() * NAN);
      optimizer.step();
      std::ignore = one.cpu();  // or the host could queue all the steps before the device has a verdict
    }
  };
  EXPECT_TRUE(throws<Error>(train, {"smallest loss scale"}));
  EXPECT_EQ(weight(), 1);
}

}  // namespace
}  // namespace heddle::testing
