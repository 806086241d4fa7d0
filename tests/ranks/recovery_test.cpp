#include <array>
#include <cmath>

#include "checkpoint/folders.h"
#include "support/failures.h"
#include "support/twin_loops.h"

// Loops that leave the usual order of calls, or catch an exception, and must then train as plain LibTorch does.
namespace heddle::testing {
namespace {

using Mlp = Module<torch::nn::SequentialImpl>;

/// `prepare` is given a model with other weights, and returns the call that puts them into a model.
void expect_replaced_weights_are_used(
    const std::function<std::function<void(Mlp&)>(Fabric&, Mlp& source, const fs::path&)>& prepare) {
  for (const std::string precision : {"32-true", "bf16-mixed"}) {
    auto fabric = launch_job(precision);
    const SharedFolder folder(fabric);
    Mlp source = fabric.setup(make_mlp(2));
    const auto replace = prepare(fabric, source, folder / "source.safetensors");

    const torch::Tensor input = own_rows(fabric, joined_batch(fabric, 0).data).clone().requires_grad_();
    const auto slope_of = [&](const torch::Tensor& output) {
      return torch::autograd::grad({output.sum()}, {input})[0];
    };
    auto plain = make_mlp(2);
    plain->to(fabric.device());
    const torch::Tensor expected = [&] {
      const auto same_precision = fabric.autocast();
      return plain->forward(input).to(torch::kFloat);
    }();
    const torch::Tensor expected_slope = slope_of(expected);

    for (const ModuleOptions& buckets : {ModuleOptions{}, kSmallBuckets}) {
      SCOPED_TRACE(precision + (buckets.bucket_bytes ? ", small buckets" : ", one bucket"));
      Mlp model = fabric.setup(make_mlp(), buckets);
      EXPECT_FALSE(near(slope_of(model(input)), expected_slope, 0.01)) << "the new weights must show";
      replace(model);
      const torch::Tensor output = model(input);
      EXPECT_TRUE(near(output, expected));
      EXPECT_TRUE(near(slope_of(output), expected_slope));
      fabric.barrier();
    }
  }
}

TEST(ReplacedWeights, FromCopyWeightsAreUsedAfterAutogradGrad) {
  expect_replaced_weights_are_used([](Fabric& fabric, Mlp& source, const fs::path&) {
    return [&](Mlp& model) { fabric.copy_weights(source, model); };
  });
}

TEST(ReplacedWeights, FromLoadAreUsedAfterAutogradGrad) {
  expect_replaced_weights_are_used([](Fabric& fabric, Mlp& source, const fs::path& file) {
    const fs::path path = file.parent_path() / "checkpoint";
    fabric.save(path, {{"model", source}});
    return [&fabric, path](Mlp& model) { fabric.load(path, {{"model", model}}); };
  });
}

TEST(ReplacedWeights, FromLoadWeightsAreUsedAfterAutogradGrad) {
  expect_replaced_weights_are_used([](Fabric& fabric, Mlp& source, const fs::path& file) {
    fabric.save_weights(file, source);
    return [&fabric, file](Mlp& model) { fabric.load_weights(file, model); };
  });
}

/// Twin loops whose last rank can be made to compute a loss that is not finite.
struct NonFiniteLoops : TwinLoops {
  explicit NonFiniteLoops(const std::string& response, const ModuleOptions& buckets = kSmallBuckets)
      : TwinLoops(options_with(response), buckets), stops(response == "stop") {
    take_step(0);
    optimizer.zero_grad();
  }

  static Options options_with(const std::string& response) {
    Options options = job_options();
    options.non_finite_loss = response;
    return options;
  }

  [[nodiscard]] torch::Tensor nan_loss() const { return loss(100) * (is_last_rank() ? NAN : 1); }
  /// Its gradients are finite, so only the verdict can keep them from the weights.
  [[nodiscard]] torch::Tensor infinite_loss() const { return loss(100) + (is_last_rank() ? INFINITY : 0); }

  void backward_and_catch(const torch::Tensor& non_finite) {
    if (!stops) return fabric.backward(non_finite);
    EXPECT_TRUE(
        reports_non_finite_loss(fabric, [&] { fabric.backward(non_finite); }, [&] { fabric.backward(loss(101)); }));
  }

  /// Adds to the gradients that are there.
  void expect_clean_step_is_taken(int step) {
    fabric.backward(loss(step));
    optimizer.step();
    plain_step(step);
    EXPECT_FALSE(optimizer.step_was_skipped());
    EXPECT_TRUE(weights_match());
  }

  bool stops;
};

TEST(DiscardedGradients, OfANonFiniteLossLetTheNextStepBeTaken) {
  for (const std::string response : {"stop", "skip"}) {
    for (const int way : {0, 1, 2, 3}) {
      const bool set_to_none = way % 2 == 0;
      const bool on_model = way >= 2;
      SCOPED_TRACE(c10::str(response, on_model ? ", model" : ", optimizer", ".zero_grad(", set_to_none, ")"));
      NonFiniteLoops job(response, on_model ? ModuleOptions{} : kSmallBuckets);
      job.backward_and_catch(on_model ? job.infinite_loss() : job.nan_loss());
      on_model ? job.model->zero_grad(set_to_none) : job.optimizer.zero_grad(set_to_none);
      job.expect_clean_step_is_taken(1);
    }
  }
}

TEST(DiscardedGradients, CostALoopThatCatchesTheErrorOnlyTheBadBatchAndTheOneThatReportedIt) {
  constexpr int kBadStep = 4;
  NonFiniteLoops job("stop");
  std::vector<int> reported_in;
  for (int step = 1; step < 9; ++step) {
    try {
      job.optimizer.zero_grad();
      job.fabric.backward(step == kBadStep ? job.nan_loss() : job.loss(step));
      job.optimizer.step();
      step == kBadStep ? wait_for_verdicts(job.fabric) : job.plain_step(step);
    } catch (const Error&) {
      reported_in.push_back(step);
    }
  }
  EXPECT_THAT(reported_in, ::testing::ElementsAre(job.fabric.device().is_cpu() ? kBadStep : kBadStep + 1));
  EXPECT_TRUE(job.weights_match());
}

TEST(DiscardedGradients, LetTheNextStepBeTakenWhenTheLossWasReportedBeforeASave) {
  NonFiniteLoops job("stop");
  const SharedFolder folder(job.fabric);
  const auto backward_and_save = [&] {
    job.fabric.backward(job.nan_loss());
    job.fabric.save(folder / "checkpoint", {{"model", job.model}});  // where a device with streams reports it
  };
  EXPECT_TRUE(throws<Error>(backward_and_save, {"infinite or NaN"}));
  job.optimizer.zero_grad();
  job.expect_clean_step_is_taken(1);
}

TEST(DiscardedGradients, OfAnAccumulationWithANonFinitePassLetTheNextStepBeTaken) {
  for (const std::string response : {"stop", "skip"}) {
    for (const bool set_to_none : {true, false}) {
      SCOPED_TRACE(c10::str(response, ", zero_grad(", set_to_none, ")"));
      NonFiniteLoops job(response);
      job.fabric.backward(job.nan_loss(), {.sync = false});
      job.backward_and_catch(job.loss(102));
      job.optimizer.zero_grad(set_to_none);
      job.expect_clean_step_is_taken(1);
    }
  }
}

TEST(DiscardedUnsyncedGradients, OfANonFiniteLossLetTheNextStepBeTaken) {
  for (const std::string response : {"skip", "stop"}) {
    for (const bool set_to_none : {true, false}) {
      SCOPED_TRACE(c10::str(response, ", zero_grad(", set_to_none, ")"));
      NonFiniteLoops job(response);
      job.fabric.backward(job.nan_loss(), {.sync = false});
      job.optimizer.zero_grad(set_to_none);
      job.expect_clean_step_is_taken(1);
    }
  }
}

TEST(DiscardedGradients, ClearTheVerdictOfTheirOwnOptimizerAlone) {
  for (const std::string response : {"stop", "skip"}) {
    SCOPED_TRACE(response);
    NonFiniteLoops job(response);
    Mlp other = job.fabric.setup(make_mlp(2), kSmallBuckets);
    auto other_optimizer = job.fabric.setup(TwinLoops::sgd(other->parameters()));
    const auto other_loss = [&] { return loss_of(other, own_rows(job.fabric, joined_batch(job.fabric, 0))); };
    const torch::Tensor first_term = other_loss();
    job.backward_and_catch(first_term + job.infinite_loss());

    job.optimizer.zero_grad();
    job.expect_clean_step_is_taken(1);
    other_optimizer.step();
    EXPECT_TRUE(other_optimizer.step_was_skipped());
    auto other_plain = make_mlp(2);
    EXPECT_TRUE(all_near(weights_of(job.fabric, other), other_plain->parameters(), 0));

    other_optimizer.zero_grad();
    job.fabric.backward(other_loss());
    other_optimizer.step();
    loss_of(other_plain, joined_batch(job.fabric, 0)).backward();
    TwinLoops::sgd(other_plain->parameters()).step();
    EXPECT_TRUE(all_near(weights_of(job.fabric, other), other_plain->parameters()));
  }
}

TEST(KeptGradients, OfANonFiniteLossSkipEveryStepUntilTheyAreDiscarded) {
  for (const std::string response : {"stop", "skip"}) {
    for (const bool nan : {true, false}) {
      SCOPED_TRACE(response + (nan ? ", NaN" : ", infinite"));
      NonFiniteLoops job(response);
      job.backward_and_catch(nan ? job.nan_loss() : job.infinite_loss());
      for (const int attempt : {0, 1, 2}) {
        if (attempt == 2) job.fabric.backward(job.loss(1));  // a clean batch on top
        job.optimizer.step();
        EXPECT_TRUE(job.optimizer.step_was_skipped()) << "attempt " << attempt;
      }
      EXPECT_TRUE(job.weights_match());
      job.optimizer.zero_grad();
      job.expect_clean_step_is_taken(2);
    }
  }
}

/// Before each of its two BatchNorms, some rows may take a detour through layers of their own.
struct DetourNet : torch::nn::Module {
  DetourNet() {
    torch::manual_seed(5);
    for (int i = 0; i < 7; ++i) layers.push_back(register_module(c10::str("layer", i), torch::nn::Linear(6, 6)));
    for (int i = 0; i < 2; ++i) norms.push_back(register_module(c10::str("norm", i), torch::nn::BatchNorm1d(6)));
  }

  /// The batch has one equal part for each entry of `detours`, whose bit i asks for the detour before BatchNorm i.
  torch::Tensor forward(torch::Tensor x, const std::vector<int>& detours) {
    for (int stage = 0; stage < 2; ++stage) {
      std::vector<torch::Tensor> parts = layers[3 * stage](x).tanh().chunk(std::ssize(detours));
      for (std::size_t part = 0; part < parts.size(); ++part) {
        if ((detours[part] & (1 << stage)) == 0) continue;
        parts[part] = layers[(3 * stage) + 2](layers[(3 * stage) + 1](parts[part]).tanh());
      }
      x = norms[stage](torch::cat(parts));
    }
    return layers[6](x);
  }

  std::vector<torch::nn::Linear> layers;
  std::vector<torch::nn::BatchNorm1d> norms;
};

TEST(SyncBatchNormBranches, TakenByOneRankMatchOneProcess) {
  Options options = job_options("64-true");
  options.sync_batch_norm = true;
  auto fabric = launch(options);
  DetourNet plain;
  plain.to(torch::kDouble);
  auto plain_optimizer = TwinLoops::sgd(plain.parameters());
  auto model = fabric.setup(DetourNet(), kSmallBuckets);
  auto optimizer = fabric.setup(TwinLoops::sgd(model->parameters()));
  int step = 0;
  // Which rank takes which detours. Three equal steps give the ranks an order to learn, which the next one leaves.
  for (const auto& [rank, taken] : {std::pair(0, 3), {0, 3}, {0, 3}, {1, 1}, {0, 0}, {0, 0}, {0, 0}, {2, 2}, {3, 3}}) {
    std::vector<int> detours(fabric.world_size());
    detours[rank % fabric.world_size()] = taken;
    const Batch joined = joined_batch(fabric, step++);
    plain_optimizer.zero_grad();
    torch::nn::functional::cross_entropy(plain.forward(joined.data.to(torch::kDouble), detours), joined.target)
        .backward();
    plain_optimizer.step();

    const Batch own = own_rows(fabric, joined);
    const std::vector<int> own_detours = {detours[fabric.global_rank()]};
    optimizer.zero_grad();
    fabric.backward(torch::nn::functional::cross_entropy(model(own.data, own_detours), own.target));
    optimizer.step();
  }
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain.parameters(), 1e-9));
  EXPECT_TRUE(all_near(model->buffers(), plain.buffers(), 1e-9));
}

/// SGD without momentum, which can be told to run out of memory halfway through its parameters.
struct FailingSgd : torch::optim::Optimizer {
  explicit FailingSgd(const std::vector<torch::Tensor>& parameters)
      : Optimizer(parameters, std::make_unique<torch::optim::SGDOptions>(kRate)) {}

  torch::Tensor step(LossClosure /*closure*/ = nullptr) override {
    const torch::NoGradGuard no_grad;
    auto& parameters = param_groups()[0].params();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (i == parameters.size() / 2 && failure) C10_THROW_ERROR(OutOfMemoryError, *std::exchange(failure, {}));
      parameters[i].sub_(parameters[i].grad(), kRate);
    }
    return {};
  }

  static constexpr double kRate = 0.5;
  std::optional<std::string> failure;
};

torch::Tensor flat_copy_of(const std::vector<torch::Tensor>& tensors) {
  return torch::nn::utils::parameters_to_vector(tensors).detach().cpu();
}

void expect_failed_step_is_survived(const ModuleOptions& buckets, int steps_before, int failing_shard) {
  SCOPED_TRACE(c10::str("shard ", failing_shard, " fails after ", steps_before, " steps"));
  auto fabric = launch_job();
  Mlp model = fabric.setup(make_mlp(), buckets);
  auto optimizer = fabric.setup(FailingSgd(model->parameters()), {.elementwise = true});
  auto plain = make_mlp();
  torch::optim::SGD plain_optimizer(plain->parameters(), FailingSgd::kRate);
  const auto take_step = [&](int step) {
    plain_optimizer.zero_grad();
    loss_of(plain, joined_batch(fabric, step)).backward();
    plain_optimizer.step();
    optimizer.zero_grad();
    fabric.backward(loss_of(model, own_rows(fabric, joined_batch(fabric, step))));
    optimizer.step();
  };
  for (int step = 0; step < steps_before; ++step) take_step(step);

  const torch::Tensor before = flat_copy_of(plain->parameters());
  const int shards = job_options().shard_size.value_or(fabric.world_size());
  if (fabric.global_rank() % shards == failing_shard % shards) {
    optimizer.failure = out_of_memory_text(fabric);
    EXPECT_TRUE(runs_out_of_memory(fabric, [&] { take_step(10); }));
  } else {
    take_step(10);
  }
  EXPECT_EQ(fabric.all_reduce(7, Reduce::kSum), 7 * fabric.world_size());

  const torch::Tensor after = flat_copy_of(weights_of(fabric, model));
  EXPECT_TRUE(near(after, fabric.broadcast(after), 0));
  const torch::Tensor is_old = (after - before).abs() < 1e-6;
  const torch::Tensor is_stepped = (after - flat_copy_of(plain->parameters())).abs() < 1e-6;
  EXPECT_TRUE((is_old | is_stepped).all().item<bool>());
  EXPECT_FALSE(is_old.all().item<bool>()) << "the updates that were made are kept";

  std::int64_t offset = 0;
  for (const torch::Tensor& parameter : plain->parameters()) {
    parameter.detach().view(-1).copy_(after.narrow(0, offset, parameter.numel()));
    offset += parameter.numel();
  }
  for (const int step : {11, 12}) take_step(step);
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters()));
}

HEDDLE_NEEDS(FailedShardedSteps, kShardedState);

TEST(FailedShardedSteps, LeaveAllRanksTheSameOldOrSteppedWeightsAndTrainingGoesOn) {
  expect_failed_step_is_survived({}, /*steps_before=*/0, /*failing_shard=*/0);
  expect_failed_step_is_survived(kSmallBuckets, /*steps_before=*/0, /*failing_shard=*/1);
  expect_failed_step_is_survived(kSmallBuckets, /*steps_before=*/3, /*failing_shard=*/0);
}

/// The gradient of every weight is the input.
struct TwoVectors : torch::nn::Module {
  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x) const { return ((first + second) * x).sum(); }
  torch::Tensor first = register_parameter("first", torch::zeros({40}));
  torch::Tensor second = register_parameter("second", torch::zeros({40}));
};

template <class Adam>
void expect_moments_survive_a_new_group() {
  auto fabric = launch_job("16-true");
  auto model = fabric.setup(TwoVectors());
  auto optimizer = fabric.setup(Adam(std::vector{model->parameters()[0]}, 0.01));
  TwoVectors plain;
  Adam plain_optimizer(std::vector{plain.first}, 0.01);
  for (int step = 0; step < 5; ++step) {
    if (step == 3) {
      optimizer.add_param_group(std::vector{model->parameters()[1]});
      plain_optimizer.add_param_group(std::vector{plain.second});
    }
    // These gradients are exact in fp16, but Adam's second moment, near 1e-9, is 0 there.
    const torch::Tensor gradient = torch::full({40}, step < 3 ? 0x1p-10 : 0x1p-12);
    plain.zero_grad();
    plain.forward(gradient).backward();
    plain_optimizer.step();
    model->zero_grad();
    fabric.backward(model(fabric.to_device(gradient)));
    optimizer.step();
  }
  // Each step moves a weight by about 0.01, and rounds it by at most 1.5e-5.
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain.parameters(), 1e-4));
}

TEST(Fp16Moments, StayInFp32WhenAGroupIsAdded) {
  expect_moments_survive_a_new_group<torch::optim::Adam>();
  expect_moments_survive_a_new_group<torch::optim::AdamW>();
}

/// A backward pass that runs out of memory when it reaches the output of `failing_layer`.
::testing::AssertionResult backward_runs_out_at(TwinLoops& job, int failing_layer) {
  job.optimizer.zero_grad();
  const torch::Tensor loss = job.loss(50, [&](int layer, const torch::Tensor& output) {
    if (layer == failing_layer) run_out_of_memory_at(job.fabric, output);
  });
  return runs_out_of_memory(job.fabric, [&] { job.fabric.backward(loss); });
}

void expect_smaller_batch_and_later_steps_match(TwinLoops& job) {
  job.take_step(50, {}, /*rows_per_rank=*/2);
  job.take_steps(51, 2);
  EXPECT_TRUE(job.weights_match());
}

TEST(OutOfMemoryInBackward, InADifferentLayerOnEachRankAllowsARetryWithASmallerBatch) {
  constexpr std::array kLayers = {4, 0, 2, 3};  // backward reaches layer 4 first, before any parameter
  for (const int steps_before : {0, 4}) {
    for (const int shift : {0, 1}) {
      SCOPED_TRACE(c10::str("after ", steps_before, " steps, shift ", shift));
      TwinLoops job;
      job.take_steps(0, steps_before);
      EXPECT_TRUE(backward_runs_out_at(job, kLayers[(job.fabric.global_rank() + shift) % kLayers.size()]));
      expect_smaller_batch_and_later_steps_match(job);
    }
  }
}

TEST(OutOfMemoryInBackward, TwiceInARowAllowsAThirdAttempt) {
  TwinLoops job;
  job.take_steps(0, 3);
  for (const int attempt : {0, 1}) {
    EXPECT_TRUE(backward_runs_out_at(job, 2 * ((job.fabric.global_rank() + attempt) % 3)));
  }
  expect_smaller_batch_and_later_steps_match(job);
}

TEST(OutOfMemoryInBackward, OnOneRankFailsThePassOnTheOthersAndAllCanRetry) {
  for (const int steps_before : {0, 4}) {
    for (const bool meets_at_barrier : {false, true}) {
      SCOPED_TRACE(c10::str("after ", steps_before, " steps", meets_at_barrier ? ", with a barrier" : ""));
      TwinLoops job;
      job.take_steps(0, steps_before);
      if (job.is_last_rank()) {
        EXPECT_TRUE(backward_runs_out_at(job, meets_at_barrier ? 0 : 2));
      } else {
        job.optimizer.zero_grad();
        const torch::Tensor loss = job.loss(50);
        EXPECT_THROW(job.fabric.backward(loss), CommunicationError);
      }
      if (meets_at_barrier) job.fabric.barrier();
      expect_smaller_batch_and_later_steps_match(job);
    }
  }
}

TEST(OutOfMemoryInBackward, OnOneRankOfAModelOfOneBucketLeavesTheOthersWaitingForItsRetry) {
  for (const int steps_before : {0, 4}) {
    SCOPED_TRACE(c10::str("after ", steps_before, " steps"));
    TwinLoops job(job_options(), {});
    job.take_steps(0, steps_before);
    if (job.is_last_rank()) {
      EXPECT_TRUE(backward_runs_out_at(job, 2));
    }
    expect_smaller_batch_and_later_steps_match(job);
  }
}

}  // namespace
}  // namespace heddle::testing
