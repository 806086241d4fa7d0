#include "optim/fused.h"

#include <random>

#include "compat/known_faults.h"
#include "cpu/tunings.h"
#include "optim/step_counts.h"
#include "support/expect.h"

namespace heddle::testing {
namespace {

namespace optim = torch::optim;
using Tensors = std::vector<torch::Tensor>;

/// Random shapes, layouts and missing gradients, against the stock step in fp64, with stock steps in between.
template <class O, class Options>
void expect_stock_results(const Options& options, torch::ScalarType dtype = torch::kFloat, double tolerance = 1e-5,
                          int most_columns = 40) {
  const FusedStep fused_step = fused_step_for(typeid(O), torch::kCPU);
  ASSERT_NE(fused_step, nullptr);
  torch::manual_seed(0);
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  const auto draw = [&](std::int64_t rows, std::int64_t columns) {
    return (random() % 2 == 0 ? torch::randn({rows, columns}) : torch::randn({columns, rows}).t()).to(dtype);
  };
  Tensors fused;
  Tensors stock;
  for (int i = 0; i < 8; ++i) {
    fused.push_back(draw(1 + (random() % 9), random() % most_columns));
    if (fused.back().element_size() == 2) fused.back().div_(8);  // or rounding would come near the size of a step
    stock.push_back(fused.back().to(torch::kDouble, false, /*copy=*/true));
  }
  O fused_optimizer(fused, options);
  O stock_optimizer(stock, options);
  for (int step = 0; step < 8; ++step) {
    for (std::size_t i = 0; i < fused.size(); ++i) {
      const bool used = random() % 4 != 0;
      fused[i].mutable_grad() = used ? draw(fused[i].size(0), fused[i].size(1)) : torch::Tensor();
      stock[i].mutable_grad() = used ? fused[i].grad().to(torch::kDouble, false, /*copy=*/true) : torch::Tensor();
    }
    if (step % 3 == 2 && dtype == torch::kFloat) {
      fused_optimizer.step();
    } else {
      const bool declines = kFusedSgdIsWrongIn16Bits && std::same_as<O, optim::SGD> &&
                            fused_optimizer.param_groups()[0].params()[0].element_size() == 2;
      EXPECT_EQ(fused_step(fused_optimizer, {}), !declines);
      if (declines) fused_optimizer.step();
    }
    stock_optimizer.step();
  }
  EXPECT_TRUE(all_near(fused, stock, tolerance)) << dtype;
}

TEST(UnitFused, AdamAndAdamWMatchTheStockStep) {
  expect_stock_results<optim::Adam>(optim::AdamOptions(0.1));
  expect_stock_results<optim::Adam>(optim::AdamOptions(0.1).weight_decay(0.3).amsgrad(true).betas({0.5, 0.6}).eps(0.1));
  expect_stock_results<optim::AdamW>(optim::AdamWOptions(0.1).weight_decay(0.3));
  expect_stock_results<optim::AdamW>(optim::AdamWOptions(0.1).amsgrad(true).betas({0.5, 0.6}), torch::kDouble, 1e-12);
}

TEST(UnitFused, HeddlesOwnAdamLoopMatchesTheStockStep) {
  use_kernels_of(Tunings(1U << static_cast<unsigned>(Tuning::kAdam)));
  expect_stock_results<optim::Adam>(optim::AdamOptions(0.1));
  expect_stock_results<optim::Adam>(optim::AdamOptions(0.1).weight_decay(0.3).betas({0.5, 0.6}).eps(0.1), torch::kFloat,
                                    1e-5, /*most_columns=*/5000);  // for several threads
  expect_stock_results<optim::AdamW>(optim::AdamWOptions(0.1).weight_decay(0.3));
  use_kernels_of(Tunings());
}

TEST(UnitFused, SgdMatchesTheStockStep) {
  expect_stock_results<optim::SGD>(optim::SGDOptions(0.1));
  expect_stock_results<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).dampening(0.3).weight_decay(0.2));
  expect_stock_results<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).nesterov(true), torch::kDouble, 1e-12);
}

TEST(UnitFused, SixteenBitWeightsStayWithinRounding) {
  for (const auto& [dtype, tolerance] : {std::pair(torch::kHalf, 0.003), std::pair(torch::kBFloat16, 0.02)}) {
    expect_stock_results<optim::Adam>(optim::AdamOptions(0.1), dtype, tolerance);
    expect_stock_results<optim::SGD>(optim::SGDOptions(0.1), dtype, tolerance);
    expect_stock_results<optim::SGD>(optim::SGDOptions(0.1).momentum(0.5), dtype, tolerance);
  }
}

TEST(UnitFused, AdamInFp16SurvivesTinyAndZeroGradients) {
  const auto weight = torch::zeros({1}, torch::kHalf);
  optim::Adam optimizer({weight}, 0.01);
  for (const double gradient : {1e-3, 0.0, 0.0}) {
    weight.mutable_grad() = torch::full({1}, gradient, torch::kHalf);
    fused_step_for(typeid(optim::Adam), torch::kCPU)(optimizer, {});
  }
  EXPECT_NEAR(weight.item<double>(), -0.0219, 1e-4);  // steps of 1, 0.670 and 0.518 learning rates
}

TEST(UnitFused, AGraphThatSavedTheOldWeightsNotices) {
  const auto weight = torch::ones({2}).requires_grad_();
  const auto stale = (weight * weight).sum();
  weight.mutable_grad() = torch::ones({2});
  optim::Adam optimizer({weight}, 0.1);
  fused_step_for(typeid(optim::Adam), torch::kCPU)(optimizer, {});
  EXPECT_TRUE(throws<c10::Error>([&] { stale.backward(); }, {"inplace"}));
}

TEST(UnitFused, TheDevicesStepCountLeavesOutSkipsAndStaysInOneTensor) {
  const auto weight = torch::ones({2});
  weight.mutable_grad() = torch::ones({2});
  optim::Adam optimizer({weight}, 0.1);
  const auto step = [&](float skip) { fused_adam_step(optimizer, torch::scalar_tensor(skip)); };
  step(0);
  auto& count = dynamic_cast<DeviceStepCount&>(*optimizer.state().begin()->second);
  const torch::Tensor on_device = count.on_device;
  step(1);
  settle_step_counts(optimizer);
  EXPECT_EQ(count.on_host(), 1);
  step(0);
  EXPECT_EQ(on_device.item<float>(), 2);
  count.on_host() = 10;  // as a load does
  step(0);
  EXPECT_EQ(on_device.item<float>(), 11);
}

TEST(UnitFused, DeclinesTensorsWithGaps) {
  const auto weight = torch::ones({4, 4}).narrow(1, 0, 2);
  weight.mutable_grad() = torch::ones({4, 2});
  optim::SGD optimizer({weight}, 0.1);
  EXPECT_FALSE(fused_step_for(typeid(optim::SGD), torch::kCPU)(optimizer, {}));
  EXPECT_TRUE(near(weight, torch::ones({4, 2}), 0));
}

}  // namespace
}  // namespace heddle::testing
