#pragma once

#include <string>

#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

namespace heddle::testing {

/// For `launch(options, function)`, on the accelerator that the command line names.
inline Options thread_ranks(int ranks, const std::string& strategy = "ddp") {
  Options options = job_options();
  options.devices = ranks;
  options.strategy = strategy;
  return options;
}

/// Takes steps under any strategy, and compares the weights with those of a plain loop on the joined batch. Collective.
inline ::testing::AssertionResult trains_as_a_plain_loop(Fabric& fabric, bool compiles = false) {
  const auto sgd = [](const auto& model) {
    return torch::optim::SGD(model->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  };
  const auto model = fabric.setup(make_mlp(), kSmallBuckets);
  auto optimizer = fabric.setup(sgd(model));
  torch::nn::Sequential plain = make_mlp();
  fabric.copy_weights(model, plain);
  torch::optim::SGD plain_optimizer = sgd(plain);

  const auto learn = [&](const Batch& batch) {
    optimizer.zero_grad();
    fabric.backward(loss_of(model, batch));
    optimizer.step();
  };
  const auto compiled = fabric.compile(learn, {.strict = true});
  for (int step = 0; step < 6; ++step) {
    const Batch joined = joined_batch(fabric, step);
    compiles ? compiled(own_rows(fabric, joined)) : learn(own_rows(fabric, joined));
    plain_optimizer.zero_grad();
    loss_of(plain, joined).backward();
    plain_optimizer.step();
  }
  return all_near(weights_of(fabric, model), plain->parameters());
}

inline void expect_training(Fabric& fabric) { EXPECT_TRUE(trains_as_a_plain_loop(fabric)); }

}  // namespace heddle::testing
