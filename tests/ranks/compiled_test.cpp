// A compiled step against the same step in plain LibTorch, or as written.

#include "checkpoint/folders.h"
#include "support/notices.h"
#include "support/passes.h"
#include "support/scoped_variables.h"
#include "support/twin_loops.h"

namespace heddle::testing::compiled {
namespace {

namespace nn = torch::nn;
using torch::Tensor;

constexpr int kSteps = 7;  // more than are recorded in a row

struct CompiledSteps : ::testing::Test, TwinLoops {
  /// Under fsdp it runs as written.
  [[nodiscard]] CompileOptions strictly() const {
    return {.strict = fabric.strategy() != "fsdp" && fabric.strategy() != "fsdp_cpu_offload"};
  }
  [[nodiscard]] Batch batch(int step, std::int64_t rows = 4) const {
    return own_rows(fabric, joined_batch(fabric, step, rows));
  }

  Tensor train(const Batch& own) {
    optimizer.zero_grad();
    Tensor value = loss_of(model, own);
    fabric.backward(value);
    optimizer.step();
    return value;
  }

  /// Runs `loop` with a function as written and compiled, each on a new job's models, and compares what they return.
  template <class Loop>
  void expect_as_written(const Loop& loop, Precision precision = "32-true", double rounding = 1e-5) {
    const auto run = [&](bool compiles) {
      Fabric job = launch_job(precision);
      job.seed(3);
      return loop(job, [&](auto function) {
        return [=, compiled = job.compile(function, strictly())](const auto&... arguments) mutable {
          return compiles ? compiled(arguments...) : function(arguments...);
        };
      });
    };
    const std::vector<Tensor> written = run(false);
    EXPECT_TRUE(all_within(run(true), written, rounding));
    const ScopedVariables exactly(kNoRoundingPasses);
    EXPECT_TRUE(all_near(run(true), written, 0));
  }
};

TEST_F(CompiledSteps, TakeThePlainLoopsStepsAndKeepTheirResults) {
  const auto step = fabric.compile([&](const Batch& own) { return train(own); }, strictly());
  std::vector<Tensor> losses;
  std::vector<Tensor> expected;
  for (int i = 0; i < 2 * kSteps; ++i) {
    const std::int64_t rows = i % 3 == 2 ? 2 : 4;
    losses.push_back(step(batch(i, rows)));
    expected.push_back(loss_of(plain, Batch(batch(i, rows).data.cpu(), batch(i, rows).target.cpu())));
    plain_step(i, rows);
  }
  EXPECT_TRUE(all_near(losses, expected));
  EXPECT_TRUE(weights_match());
}

TEST_F(CompiledSteps, MakeTheSameCollectivesAsRanksThatRunThemAsWritten) {
  const auto step = fabric.compile([&](const Batch& own) { return train(own); }, strictly());
  for (int i = 0; i < kSteps; ++i) {
    (fabric.global_rank() + i) % 3 == 0 ? train(batch(i)) : step(batch(i));
    plain_step(i);
  }
  EXPECT_TRUE(weights_match());
}

TEST_F(CompiledSteps, AccumulateClipAndFollowTheirScheduler) {
  lr::Scheduler scheduler(optimizer, lr::linear(kSteps));
  const auto step = fabric.compile(
      [&](const Batch& own, bool is_last, bool keeps_tensors) {
        fabric.backward(loss_of(model, own), {.sync = is_last});
        if (!is_last) return Tensor();
        Tensor norm = fabric.clip_gradients(optimizer, {.max_norm = 0.3});
        optimizer.step();
        scheduler.step();
        optimizer.zero_grad(!keeps_tensors);
        return norm;
      },
      strictly());
  for (int i = 0; i < kSteps; ++i) {
    EXPECT_FALSE(step(batch(2 * i), false, false).defined());
    const Tensor norm = step(batch((2 * i) + 1), true, i >= 2);
    plain_optimizer.zero_grad();
    plain_optimizer.param_groups()[0].options().set_lr(0.1 * (kSteps - i) / kSteps);
    for (const int part : {0, 1}) loss_of(plain, joined_batch(fabric, (2 * i) + part)).backward();
    EXPECT_NEAR(norm.item<double>(), nn::utils::clip_grad_norm_(plain->parameters(), 0.3), 1e-5);
    plain_optimizer.step();
  }
  EXPECT_TRUE(weights_match());
}

TEST_F(CompiledSteps, ResetGradientsThatOnlyAnotherRankMade) {
  const auto step = fabric.compile(
      [&](const Tensor& x, bool goes_deep) {
        fabric.backward(model.call([&](nn::SequentialImpl& layers) {
          return (goes_deep ? layers.forward(x) : layers[0]->as<nn::Linear>()->forward(x)).square().mean();
        }));
        optimizer.step();
        model->zero_grad();
      },
      strictly());
  for (int i = 0; i < kSteps; ++i) {
    step(batch(i).data, is_last_rank());
    for (const Tensor& parameter : model->parameters()) EXPECT_FALSE(parameter.grad().defined());
  }
}

TEST_F(CompiledSteps, SumTheGradientsOfSharedAndRecomputedWeights) {
  expect_as_written([&](Fabric& job, const auto& compile) {
    const auto net = job.setup(nn::Sequential(nn::Linear(6, 6), nn::Linear(6, 6), nn::Linear(6, 6)), kSmallBuckets);
    auto sgd = job.setup(TwinLoops::sgd(net->parameters()));
    const auto forward = [](nn::SequentialImpl& layers, Tensor x) {
      const auto layer = [&layers](int index, const Tensor& y) { return (layers.begin() + index)->forward(y).tanh(); };
      for (int turn = 0; turn < 5; ++turn) x = layer(0, x);
      for (const int index : {1, 2, 1}) x = recompute([=](const Tensor& y) { return layer(index, y); }, x);
      return x;
    };
    auto step = compile([&](const Batch& own, bool clears) {
      if (clears) sgd.zero_grad();
      job.backward(net.call(forward, own.data).square().mean());
      sgd.step();
    });
    for (int i = 0; i < 2 * kSteps; ++i) step(batch(i), i % 4 != 3);
    return weights_of(job, net);
  });
}

TEST_F(CompiledSteps, FollowFreezingAndNewGroups) {
  const auto head = fabric.setup(make_mlp(2));
  const auto step = fabric.compile(
      [&](const Batch& own) {
        optimizer.zero_grad();
        fabric.backward(loss_of(model, own) + loss_of(head, own));
        optimizer.step();
      },
      strictly());
  auto plain_head = make_mlp(2);
  for (int i = 0; i < 3 * kSteps; ++i) {
    for (const Tensor& weight : {model->parameters()[0], plain->parameters()[0]}) weight.requires_grad_(i < kSteps);
    if (i == 2 * kSteps) {
      optimizer.add_param_group(head->parameters());
      plain_optimizer.add_param_group(plain_head->parameters());
    }
    step(batch(i));
    plain_optimizer.zero_grad();
    (loss_of(plain, joined_batch(fabric, i)) + loss_of(plain_head, joined_batch(fabric, i))).backward();
    plain_optimizer.step();
  }
  EXPECT_TRUE(weights_match());
  EXPECT_TRUE(all_near(weights_of(fabric, head), plain_head->parameters()));
}

HEDDLE_NEEDS(CompiledSteps.ReportALossThatIsNotFiniteAndGoOn, kCpu);

TEST_F(CompiledSteps, ReportALossThatIsNotFiniteAndGoOn) {
  const auto step = fabric.compile([&](const Batch& own) { return train(own); }, strictly());
  for (int i = 0; i < kSteps; ++i) {
    const Batch bad(batch(i).data * (is_last_rank() ? NAN : 1), batch(i).target);
    EXPECT_TRUE(throws<Error>([&] { step(bad); }, {"infinite or NaN"}));
    step(batch(i));
    plain_step(i);
  }
  EXPECT_TRUE(weights_match());
}

TEST_F(CompiledSteps, HoldCollectivesAndMetrics) {
  expect_as_written([&](Fabric& job, const auto& compile) {
    const auto net = job.setup(make_mlp(), kSmallBuckets);
    auto sgd = job.setup(TwinLoops::sgd(net->parameters()));
    RunningMean mean(job);
    auto step = compile([&](const Batch& own) {
      sgd.zero_grad();
      const Tensor value = job.masked_mean(net(own.data).square().sum(1), own.target > 0);
      job.backward(value);
      sgd.step();
      mean.add(value, 2);
      job.log("loss", value);
      return std::vector{job.all_reduce(own.target, Reduce::kMean), job.all_gather(own.data.t()).exp(),
                         job.broadcast(own.data, job.world_size() - 1) + 1};
    });
    std::vector<Tensor> results;
    for (int i = 0; i < kSteps; ++i) std::ranges::copy(step(batch(i)), std::back_inserter(results));
    results.push_back(torch::tensor(mean.value()));
    std::ranges::copy(weights_of(job, net), std::back_inserter(results));
    return results;
  });
}

TEST_F(CompiledSteps, DrawAndRoundAsWrittenAtEveryPrecision) {
  const auto loop = [&](Fabric& job, const auto& compile) {
    const auto net = job.setup(nn::Sequential(nn::Linear(nn::LinearOptions(6, 8).bias(false)), nn::BatchNorm1d(8),
                                              nn::Dropout(0.3), nn::Linear(8, 8), nn::Dropout(0.2), nn::Linear(8, 3)),
                               kSmallBuckets);
    auto adam = job.setup(torch::optim::Adam(net->parameters(), 0.01));
    const auto forward = [](nn::SequentialImpl& layers, const Tensor& x) {
      const auto run = [&layers](int first, int end, Tensor y) {
        for (int i = first; i < end; ++i) y = (layers.begin() + i)->forward(y);
        return y;
      };
      return run(3, 6, recompute([run](const Tensor& y) { return run(0, 3, y); }, x));
    };
    auto step = compile([&](const Batch& own) {
      net->train();
      adam.zero_grad();
      Tensor value = nn::functional::cross_entropy(net.call(forward, own.data), own.target);
      job.backward(value);
      adam.step();
      return value;
    });
    auto infer = compile([&](const Tensor& x) { return net(x); });
    std::vector<Tensor> results;
    for (int i = 0; i < 2 * kSteps; ++i) {
      results.push_back(step(batch(i)).detach());
      EXPECT_TRUE(net->is_training());
      const torch::NoGradGuard no_grad;
      net->train(i % 2 == 0);
      results.push_back(infer(batch(i).data));
    }
    results.push_back(torch::rand({3}, job.device()));
    std::ranges::copy(net->buffers(), std::back_inserter(results));
    return results;
  };
  expect_as_written(loop);
  for (const Precision precision : {Precision("bf16-mixed"), Precision("16-mixed"), Precision("bf16-true")})
    expect_as_written(loop, precision, 0.05);
}

TEST_F(CompiledSteps, TrainAGanWithAGradientPenalty) {
  expect_as_written([&](Fabric& job, const auto& compile) {
    const auto generator = job.setup(nn::Linear(2, 6));
    const auto critic = job.setup(make_mlp(), kSmallBuckets);
    auto for_generator = job.setup(torch::optim::Adam(generator->parameters(), 0.01));
    auto for_critic = job.setup(torch::optim::RMSprop(critic->parameters(), 0.01));
    auto step = compile([&](const Tensor& real) {
      const Tensor fake = generator(torch::randn({4, 2}, job.device()));
      const Tensor between = torch::lerp(real, fake, 0.3).detach().requires_grad_();
      const Tensor slope = torch::autograd::grad({critic(between).sum()}, {between}, {}, true, true)[0];
      for_critic.zero_grad();
      job.backward(critic(fake.detach()).mean() - critic(real).mean() + (slope.norm(2, 1) - 1).square().mean());
      for_critic.step();
      for_generator.zero_grad();
      job.backward(-critic(fake).mean());
      for_generator.step();
    });
    for (int i = 0; i < kSteps; ++i) step(batch(i).data);
    return weights_of(job, generator);
  });
}

HEDDLE_NEEDS(CompiledSteps.ReadAndChangeGradientsAndTargetNetworks, kWholeGradients);

TEST_F(CompiledSteps, ReadAndChangeGradientsAndTargetNetworks) {
  expect_as_written([&](Fabric& job, const auto& compile) {
    const auto net = job.setup(make_mlp(), kSmallBuckets);
    auto target = make_mlp(2);
    target->to(job.device());
    auto sgd = job.setup(TwinLoops::sgd(net->parameters()));
    auto step = compile([&](const Batch& own) {
      sgd.zero_grad();
      job.backward(loss_of(net, own));
      const std::vector<Tensor> weights = net->parameters();
      weights[0].grad().clamp_(-0.01, 0.01);
      weights[1].mutable_grad() = weights[1].grad().sign();
      weights[2].mutable_grad().reset();
      sgd.step();
      for (std::size_t i = 0; i < weights.size(); ++i) target->parameters()[i].data().lerp_(weights[i].data(), 0.1);
      return weights[3].grad();
    });
    std::vector<Tensor> results = target->parameters();
    for (int i = 0; i < kSteps; ++i) results.push_back(step(batch(i)));
    return results;
  });
}

HEDDLE_NEEDS(CompiledSteps.ResumeBitForBit, kOneNode);

TEST_F(CompiledSteps, ResumeBitForBit) {
  const SharedFolder folder(fabric);
  const State state{{"model", model}, {"optimizer", optimizer}};
  const auto noisy = [&](const Batch& own) { return train({torch::dropout(own.data, 0.3, true), own.target}); };
  const auto step = fabric.compile(noisy, strictly());
  for (int i = 0; i < 2 * kSteps; ++i) {
    if (i == kSteps) fabric.save(folder / "checkpoint", state);
    step(batch(i));
  }
  const std::vector<Tensor> whole = weights_of(fabric, model);
  for (const auto& resumed : {step, fabric.compile(noisy, strictly())}) {
    fabric.load(folder / "checkpoint", state);
    for (int i = kSteps; i < 2 * kSteps; ++i) resumed(batch(i));
    EXPECT_TRUE(all_near(weights_of(fabric, model), whole, 0));
  }
}

TEST_F(CompiledSteps, ThatCannotHaveAPlanTrainAsWrittenWithOneNotice) {
  const auto step = fabric.compile([&](const Batch& own) {
    const auto value = train(own).item<double>();
    fabric.barrier();
    return value;
  });
  const auto loop = [&] {
    for (int i = 0; i < kSteps; ++i) {
      step(batch(i));
      plain_step(i);
    }
  };
  EXPECT_TRUE(is_one_notice(notices_of(fabric, loop), {"compiled_test.cpp", strictly().strict ? ".item()" : "fsdp"}));
  EXPECT_TRUE(weights_match());
}

}  // namespace
}  // namespace heddle::testing::compiled
