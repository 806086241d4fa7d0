#include <cmath>

#include "base/text.h"
#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

namespace heddle::testing {
namespace {

/// A job whose last rank can be made to compute a NaN loss.
struct Training {
  explicit Training(NonFiniteLoss response)
      : fabric([&] {
          Options options = job_options();
          options.non_finite_loss = response;
          return launch(options);
        }()) {}

  void backward(int step, bool spoiled, BackwardOptions options = {}) {
    const bool here = spoiled && fabric.global_rank() == fabric.world_size() - 1;
    fabric.backward(loss_of(model, own_rows(fabric, joined_batch(fabric, step))) * (here ? NAN : 1), options);
  }

  void take_step(int step, bool spoiled = false) {
    optimizer.zero_grad();
    backward(step, spoiled);
    optimizer.step();
  }

  Fabric fabric;
  Module<torch::nn::SequentialImpl> model = fabric.setup(make_mlp(), kSmallBuckets);
  Optimizer<torch::optim::Adam> optimizer = fabric.setup(torch::optim::Adam(model->parameters(), 0.01));
};

TEST(NonFiniteLosses, StopEveryRankBeforeTheWeightsChange) {
  Training job("stop");
  job.take_step(0);
  const auto before = weights_of(job.fabric, job.model);
  job.optimizer.zero_grad();
  job.backward(1, /*spoiled=*/true, {.sync = false});
  const auto go_on = [&] {
    job.backward(2, /*spoiled=*/false);
    // An accelerator reports a step later.
    ASSERT_FALSE(job.fabric.device().is_cpu());
    job.optimizer.step();
    EXPECT_TRUE(job.optimizer.step_was_skipped());
    job.take_step(3);
  };
  EXPECT_TRUE(
      throws<Error>(go_on, {concat("on rank ", job.fabric.world_size() - 1, " in step 2 "), "non_finite_test.cpp:"}));
  job.optimizer.step();
  EXPECT_TRUE(all_near(weights_of(job.fabric, job.model), before, 0));
}

TEST(NonFiniteLosses, SkippedAreAsIfTheBatchHadNotCome) {
  Training job("skip");
  auto plain = make_mlp();
  torch::optim::Adam plain_optimizer(plain->parameters(), 0.01);
  for (int step = 0; step < 4; ++step) {
    job.take_step(step, /*spoiled=*/step == 1);
    EXPECT_EQ(job.optimizer.step_was_skipped(), step == 1);
    if (step == 1) continue;
    plain_optimizer.zero_grad();
    loss_of(plain, joined_batch(job.fabric, step)).backward();
    plain_optimizer.step();
  }
  EXPECT_TRUE(all_near(weights_of(job.fabric, job.model), plain->parameters()));
}

TEST(NonFiniteLosses, IgnoredReachTheWeights) {
  Training job("ignore");
  job.take_step(0, /*spoiled=*/true);
  EXPECT_TRUE(weights_of(job.fabric, job.model).back().isnan().all().item<bool>());
}

}  // namespace
}  // namespace heddle::testing
