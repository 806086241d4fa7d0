#include "checkpoint/folders.h"
#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

namespace heddle::testing {
namespace {

namespace optim = torch::optim;

/// Keeps its state outside `state()`, and saves it as LibTorch's optimizers do.
struct Averaging : optim::Optimizer {
  explicit Averaging(const std::vector<torch::Tensor>& parameters)
      : Optimizer({optim::OptimizerParamGroup(parameters)}, std::make_unique<optim::SGDOptions>(0.1)) {}
  torch::Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_grad;
    auto& parameters = param_groups()[0].params();
    for (std::size_t i = sums.size(); i < parameters.size(); ++i) sums.push_back(torch::zeros_like(parameters[i]));
    ++steps;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      parameters[i].sub_(sums[i].add_(parameters[i].grad()), param_groups()[0].options().get_lr() / steps);
    }
    return {};
  }
  void save(torch::serialize::OutputArchive& archive) const override {
    archive.write("sums", c10::IValue(sums));
    archive.write("steps", steps);
  }
  void load(torch::serialize::InputArchive& archive) override {
    c10::IValue value;
    archive.read("sums", value);
    sums = value.toTensorVector();
    archive.read("steps", value);
    steps = value.toDouble();
  }
  std::vector<torch::Tensor> sums;
  double steps = 0;
};

template <class Make>
void expect_exact_resume(const Make& make, Precision precision = "32-true") {
  auto fabric = launch_job(precision);
  const SharedFolder folder(fabric);
  // Steps 0 to 5, with a save after step 2, or only those after a load.
  const auto run = [&](bool resumes) {
    auto model = fabric.setup(make_mlp(resumes ? 2 : 1), kSmallBuckets);
    auto optimizer = fabric.setup(make(model->parameters()), {.elementwise = true});
    optim::StepLR scheduler(optimizer, 2, 0.5);
    int step = 0;
    const State state{{"model", model}, {"optimizer", optimizer}, {"scheduler", scheduler}, {"step", step}};
    if (resumes) fabric.load(folder / "checkpoint", state);
    while (step < 6) {
      optimizer.step([&] {
        optimizer.zero_grad();
        auto loss = loss_of(model, own_rows(fabric, joined_batch(fabric, step)));
        fabric.backward(loss);
        return loss;
      });
      scheduler.step();
      ++step;
      // The second of these also saves what a load has made.
      if (step == 3 || (resumes && step == 4)) fabric.save(folder / "checkpoint", state);
    }
    return weights_of(fabric, model);
  };
  const auto uninterrupted = run(false);
  EXPECT_TRUE(all_near(run(true), uninterrupted, 0));
  EXPECT_TRUE(all_near(run(true), uninterrupted, 0));
}

TEST(CheckpointRanks, EveryOptimizerResumesBitForBit) {
  using Tensors = const std::vector<torch::Tensor>&;
  expect_exact_resume([](Tensors p) { return optim::SGD(p, optim::SGDOptions(0.1).momentum(0.9).dampening(0.3)); });
  expect_exact_resume([](Tensors p) { return optim::Adam(p, optim::AdamOptions(0.05).amsgrad(true)); });
  expect_exact_resume([](Tensors p) { return optim::AdamW(p, 0.05); }, "16-true");
  expect_exact_resume([](Tensors p) { return optim::Adagrad(p, optim::AdagradOptions(0.1).lr_decay(0.1)); });
  expect_exact_resume(
      [](Tensors p) { return optim::RMSprop(p, optim::RMSpropOptions(0.01).centered(true).momentum(0.5)); });
  expect_exact_resume([](Tensors p) { return Averaging(p); });
  if (launch_job().strategy() == "ddp") {
    expect_exact_resume([](Tensors p) { return optim::LBFGS(p, optim::LBFGSOptions(0.3).max_iter(3)); });
  }
}

TEST(CheckpointRanks, EachRankGetsItsOwnValuesAndGeneratorBack) {
  auto fabric = launch_job();
  const SharedFolder folder(fabric);
  fabric.seed(3);
  const int rank = fabric.global_rank();
  int number = rank;
  std::vector<torch::Tensor> episodes(3 - rank, torch::full({2}, rank, fabric.device()));
  const State state{{"number", number}, {"episodes", episodes}};
  fabric.save(folder / "checkpoint", state);
  const std::vector draws = {torch::rand({3}), torch::rand({3}, fabric.device())};
  number = -1;
  episodes.clear();
  fabric.load(folder / "checkpoint", state);
  EXPECT_EQ(number, rank);
  ASSERT_EQ(episodes.size(), 3 - rank);
  EXPECT_TRUE(near(episodes.back(), torch::full({2}, rank), 0));
  EXPECT_EQ(episodes.back().device(), fabric.device());
  EXPECT_TRUE(all_near({torch::rand({3}), torch::rand({3}, fabric.device())}, draws, 0));
}

TEST(CheckpointRanks, ABackgroundSaveHoldsTheStateAsItWasAndItsFailureComesAtTheNextSave) {
  auto fabric = launch_job();
  const SharedFolder folder(fabric);
  const auto model = fabric.setup(make_mlp(1), kSmallBuckets);
  const State state{{"model", model}};
  fabric.save(folder / "checkpoint", state, {.background = true});
  fabric.copy_weights(make_mlp(2), model);
  EXPECT_TRUE(all_near(weights_of(fabric, model), make_mlp(2)->parameters(), 0));
  fabric.load(folder / "checkpoint", state);
  EXPECT_TRUE(all_near(weights_of(fabric, model), make_mlp(1)->parameters(), 0));

  fabric.save(folder / "checkpoint/manifest.json/below", state, {.background = true});
  EXPECT_TRUE(throws<CheckpointError>([&] { fabric.save(folder / "next", state); }, {"background", "is not a folder"}));
  fabric.save(folder / "next", state, {.background = true});
  fabric.finish_saving();
  EXPECT_TRUE(fs::exists(folder / "next/manifest.json"));
}

TEST(CheckpointRanks, ANonFiniteWeightThrowsOnAllAndLeavesTheOldCheckpoint) {
  auto fabric = launch_job();
  const SharedFolder folder(fabric);
  const auto model = fabric.setup(make_mlp(1), kSmallBuckets);
  const State state{{"model", model}};
  fabric.save(folder / "checkpoint", state);
  const auto files = names_in(folder / "checkpoint");
  fabric.with_full_parameters(model, [&] { model->parameters()[2].detach()[6][8].fill_(NAN); });
  for (const char* name : {"checkpoint", "new"}) {
    EXPECT_TRUE(
        throws<CheckpointError>([&] { fabric.save(folder / name, state); }, {"model/2.weight", "allow_non_finite"}));
  }
  fabric.barrier();
  EXPECT_EQ(names_in(folder / "checkpoint"), files);
  EXPECT_THAT(names_in(folder / ""), ::testing::ElementsAre("checkpoint"));
  fabric.save(folder / "new", state, {.allow_non_finite = true});
  fabric.load(folder / "checkpoint", state);
  EXPECT_TRUE(all_near(weights_of(fabric, model), make_mlp(1)->parameters(), 0));
}

TEST(CheckpointRanks, DamageToAnyRanksFileThrowsOnAllAndChangesNothing) {
  auto fabric = launch_job();
  const SharedFolder folder(fabric);
  const auto model = fabric.setup(make_mlp(1), kSmallBuckets);
  fabric.save(folder / "checkpoint", {{"model", model}});
  fabric.copy_weights(make_mlp(2), model);
  const auto names = names_in(folder / "checkpoint");
  const std::string last = *std::next(names.rbegin());
  fabric.rank_zero_first([&] {
    std::string bytes = bytes_in(folder / "checkpoint" / last);
    bytes.back() ^= 1;
    if (fabric.is_global_zero()) write_bytes(folder / "checkpoint" / last, bytes);
  });
  EXPECT_TRUE(
      throws<CheckpointError>([&] { fabric.load(folder / "checkpoint", {{"model", model}}); }, {last, "damaged"}));
  EXPECT_TRUE(all_near(weights_of(fabric, model), make_mlp(2)->parameters(), 0));
  EXPECT_FALSE(fabric.newest_checkpoint(folder / ""));
  EXPECT_TRUE(
      throws<CheckpointError>([&] { fabric.save_weights(folder / "model.npz", model); }, {".safetensors or .pt"}));
}

/// A stateful stream of the numbers 0 to 19.
struct Counting : torch::data::datasets::StatefulDataset<Counting, torch::Tensor, std::size_t> {
  std::optional<torch::Tensor> get_batch(std::size_t count) override {
    if (next >= 20) return std::nullopt;
    next += count;
    return torch::arange(next - static_cast<std::int64_t>(count), next);
  }
  void reset() override { next = 0; }
  [[nodiscard]] std::optional<std::size_t> size() const override { return std::nullopt; }
  void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  void load(torch::serialize::InputArchive& /*archive*/) override {}
  std::int64_t next = 0;
};

struct Noisy : torch::data::datasets::BatchDataset<Noisy, torch::Tensor> {
  torch::Tensor get_batch(torch::ArrayRef<std::size_t> indices) override {
    return torch::tensor(std::vector<double>(indices.begin(), indices.end())) + torch::rand({std::ssize(indices)});
  }
  [[nodiscard]] std::optional<std::size_t> size() const override { return 19; }
};

struct Shuffling : torch::data::samplers::Sampler<> {
  void reset(std::optional<std::size_t> /*size*/) override {
    const auto order = torch::randperm(19);
    left.assign(order.const_data_ptr<std::int64_t>(), order.const_data_ptr<std::int64_t>() + order.numel());
  }
  std::optional<std::vector<std::size_t>> next(std::size_t count) override {
    if (left.empty()) return std::nullopt;
    std::vector batch(left.end() - static_cast<std::ptrdiff_t>(std::min(count, left.size())), left.end());
    left.resize(left.size() - batch.size());
    return batch;
  }
  void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  void load(torch::serialize::InputArchive& /*archive*/) override {}
  std::vector<std::size_t> left;
};

TEST(CheckpointRanks, ALoaderResumesAfterEveryBatchOfTwoEpochs) {
  auto fabric = launch_job();
  const SharedFolder folder(fabric);
  const auto expect_resumes = [&](const auto& make_loader) {
    std::vector<torch::Tensor> expected;
    const auto run = [&](std::optional<std::size_t> resume_at) {
      fabric.seed(resume_at ? 99 : 1);
      const auto loader = make_loader();
      int epoch = 0;
      std::vector<torch::Tensor> seen;
      const State state{{"loader", loader}, {"epoch", epoch}, {"seen", seen}};
      if (resume_at) fabric.load(folder / std::to_string(*resume_at), state);
      for (; epoch < 2; ++epoch) {
        for (const torch::Tensor& batch : loader) {
          seen.push_back(batch + (100 * epoch));
          if (!resume_at) fabric.save(folder / std::to_string(seen.size()), state);
        }
      }
      return seen;
    };
    expected = run({});
    ASSERT_GE(expected.size(), 4);
    for (std::size_t done = 1; done <= expected.size(); ++done) EXPECT_TRUE(all_near(run(done), expected, 0)) << done;
  };
  expect_resumes([&] { return fabric.setup_dataloader(Noisy(), torch::data::DataLoaderOptions(3).workers(2)); });
  expect_resumes([&] { return fabric.setup_dataloader(Noisy(), Shuffling(), 4); });
  expect_resumes([&] {
    return fabric.setup_dataloader(Counting(), torch::data::DataLoaderOptions(5).workers(1), {.shard = false});
  });
}

TEST(CheckpointRanks, ALoaderThatIsBuiltForEachEpochResumesWithinOneAndBetweenTwo) {
  auto fabric = launch_job();
  const SharedFolder folder(fabric);
  const auto loader_of = [&](int epoch) { return fabric.setup_dataloader(Noisy(), 3, {.seed = epoch}); };
  const auto batches_of = [](const auto& loader) {
    std::vector<torch::Tensor> batches;
    for (const torch::Tensor& batch : loader) batches.push_back(batch);
    return batches;
  };
  const auto first = loader_of(0);
  std::vector<torch::Tensor> rest;
  bool has_saved = false;
  for (const torch::Tensor& batch : first) {
    if (has_saved) rest.push_back(batch);
    if (!std::exchange(has_saved, true)) fabric.save(folder / "within", {{"loader", first}});
  }
  fabric.save(folder / "between", {{"loader", first}});

  const auto again = loader_of(0);
  fabric.load(folder / "within", {{"loader", again}});
  EXPECT_TRUE(all_near(batches_of(again), rest, 0));
  const auto second = loader_of(1);
  fabric.load(folder / "between", {{"loader", second}});
  EXPECT_TRUE(all_near(batches_of(second), batches_of(loader_of(1)), 0));
}

}  // namespace
}  // namespace heddle::testing
