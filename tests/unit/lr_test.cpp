#include <heddle/error.h>
#include <heddle/lr.h>

#include "support/expect.h"

namespace heddle::testing {
namespace {

namespace optim = torch::optim;

/// Of two groups that start at 0.1 and 0.01: the rates of both and the first's beta, at each of 8 steps.
torch::Tensor settings_under(const lr::Schedule& schedule) {
  optim::Adam optimizer({torch::zeros({1})}, 0.1);
  optimizer.add_param_group({{torch::zeros({1})}, std::make_unique<optim::AdamOptions>(0.01)});
  lr::Scheduler scheduler(optimizer, schedule);
  std::vector<double> settings;
  for (int step = 0; step < 8; ++step, scheduler.step()) {
    const auto& groups = optimizer.param_groups();
    settings.insert(settings.end(), {scheduler.rate(), groups[1].options().get_lr(),
                                     std::get<0>(static_cast<const optim::AdamOptions&>(groups[0].options()).betas())});
  }
  return torch::tensor(settings, torch::kDouble).view({8, 3}).t();
}

::testing::AssertionResult is(const torch::Tensor& actual, const std::vector<double>& expected) {
  return near(actual, torch::tensor(expected, torch::kDouble), 1e-10);
}

// The values come from torch.optim.lr_scheduler in PyTorch 2.14.1.
TEST(UnitSchedules, GivePythonsValues) {
  EXPECT_TRUE(is(settings_under([](std::int64_t step) { return 1.0 / (1 + step); })[0],
                 {0.1, 0.05, 0.03333333333, 0.025, 0.02, 0.01666666667, 0.01428571429, 0.0125}));
  EXPECT_TRUE(is(settings_under(lr::linear(5, 0.25, 1))[0], {0.025, 0.04, 0.055, 0.07, 0.085, 0.1, 0.1, 0.1}));
  EXPECT_TRUE(is(settings_under(lr::cosine(6, 0.001))[0],
                 {0.1, 0.09336825749, 0.07525, 0.0505, 0.02575, 0.007631742513, 0.001, 0.007631742513}));
  EXPECT_TRUE(is(settings_under(lr::cosine(6, 0.001))[1],
                 {0.01, 0.009397114317, 0.00775, 0.0055, 0.00325, 0.001602885683, 0.001, 0.001602885683}));
  EXPECT_TRUE(is(settings_under(lr::warm_up(3, lr::cosine(5)))[0],
                 {0.025, 0.05, 0.075, 0.1, 0.09045084972, 0.06545084972, 0.03454915028, 0.009549150281}));
  EXPECT_TRUE(is(settings_under(lr::one_cycle(8))[0], {0.004, 0.08192751049, 0.09719417774, 0.08117456539,
                                                       0.05559840141, 0.02830609982, 0.007664159383, 4e-07}));
  EXPECT_TRUE(is(settings_under(lr::one_cycle(8))[1], {0.0004, 0.008192751049, 0.009719417774, 0.008117456539,
                                                       0.005559840141, 0.002830609982, 0.0007664159383, 4e-08}));
  EXPECT_TRUE(is(settings_under(lr::one_cycle(8))[2],
                 {0.95, 0.8688255099, 0.8528058335, 0.8688255099, 0.8944017762, 0.921694187, 0.94233621, 0.95}));
}

TEST(UnitSchedules, OneCycleTakesItsStartTurnAndEndFromItsOptions) {
  const auto schedule = lr::one_cycle(
      8, {.pct_start = 0.5, .div_factor = 2, .final_div_factor = 5, .base_momentum = 0.5, .max_momentum = 0.7});
  const torch::Tensor corners = settings_under(schedule).index_select(1, torch::tensor({0, 3, 7}));
  EXPECT_TRUE(is(corners[0], {0.05, 0.1, 0.01}));
  EXPECT_TRUE(is(corners[2], {0.7, 0.5, 0.7}));
}

TEST(UnitSchedules, TakeARateAndAMomentumOfOnesOwn) {
  lr::Schedule schedule;
  schedule.rate = [](std::int64_t step, double base) { return step < 7 ? base : 0.5; };
  schedule.momentum = [](std::int64_t step) { return step / 10.0; };
  EXPECT_TRUE(is(settings_under(schedule).select(1, 6), {0.1, 0.01, 0.6}));
  EXPECT_TRUE(is(settings_under(schedule).select(1, 7), {0.5, 0.5, 0.7}));
}

TEST(UnitSchedules, DoNotUndoAnotherChangeOfTheRate) {
  optim::SGD optimizer({torch::zeros({1})}, 0.5);
  lr::Scheduler scheduler(optimizer, lr::warm_up(1));
  optimizer.param_groups()[0].options().set_lr(0.125);
  EXPECT_TRUE(throws<UsageError>([&] { scheduler.step(); }, {"from 0.25 to 0.125", "one scheduler"}));
  EXPECT_EQ(scheduler.rate(), 0.125);
}

TEST(UnitSchedules, RefuseWhatCannotWork) {
  optim::Adagrad optimizer({torch::zeros({1})}, 0.1);
  EXPECT_TRUE(throws<UsageError>([] { std::ignore = lr::cosine(0); }, {"lr::cosine", "not 0"}));
  EXPECT_TRUE(throws<UsageError>([] { std::ignore = lr::one_cycle(9, {.pct_start = 30}); }, {"pct_start"}));
  EXPECT_TRUE(throws<UsageError>([&] { lr::Scheduler(optimizer, lr::one_cycle(9)); }, {".cycle_momentum = false"}));
  EXPECT_TRUE(throws<UsageError>([&] { lr::Scheduler(optimizer, [](double step) { return 1 / std::sqrt(step); }); },
                                 {"rate of inf at step 0"}));
  EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), 0.1);
  lr::Scheduler(optimizer, lr::linear(1)).step();
  EXPECT_TRUE(throws<UsageError>([&] { lr::Scheduler(optimizer, lr::cosine(9)); }, {"rate, which is 0"}));
}

}  // namespace
}  // namespace heddle::testing
