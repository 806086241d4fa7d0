#include "checkpoint/folders.h"
#include "support/notices.h"
#include "support/training.h"

namespace heddle::testing::gradient_kinds {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;
using torch::Tensor;

/// An embedding whose gradient is sparse, or else dense, and a head.
struct Lookup : nn::Module {
  explicit Lookup(bool is_sparse) : sparse(is_sparse) {
    torch::manual_seed(4);
    table = register_parameter("table", torch::randn({20, 6}));
    head = register_module("head", nn::Linear(6, 3));
  }
  Tensor forward(const Tensor& ids) { return head(torch::embedding(table, ids, /*padding_idx=*/0, false, sparse)); }

  bool sparse;
  Tensor table;
  nn::Linear head = nullptr;
};

struct SparseGradients : ::testing::Test {
  /// In odd steps, the last rank looks up only the padding row.
  [[nodiscard]] Tensor ids(int step) const {
    Tensor all = torch::randint(20, {3L * fabric.data_size()}, at::detail::createCPUGenerator(step), torch::kLong);
    if (step % 2 == 1) all.slice(0, -3).zero_();
    return all;
  }

  void backward(int step, bool sync = true) {
    fabric.backward(model(own_rows(fabric, ids(step))).square().mean(), {.sync = sync});
    plain.forward(ids(step)).square().mean().backward();
  }

  /// The plain model's gradients are dense, which every optimizer takes.
  template <class O, class Settings>
  void expect_plain_training(const Settings& settings, OptimizerOptions options = {}) {
    auto optimizer = fabric.setup(O(model->parameters(), settings), options);
    O plain_optimizer(plain.parameters(), settings);
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad(/*set_to_none=*/step == 1);
      plain_optimizer.zero_grad();
      backward(step, /*sync=*/false);
      backward(step + 11);
      fabric.clip_gradients(optimizer, {.max_norm = 0.5});
      nn::utils::clip_grad_norm_(plain.parameters(), 0.5);
      optimizer.step();
      plain_optimizer.step();
    }
    EXPECT_TRUE(all_near(weights_of(fabric, model), plain.parameters()));
    const SharedFolder folder(fabric);
    EXPECT_NO_THROW(fabric.save(folder / "checkpoint", {{"optimizer", optimizer}}));
    model->zero_grad();
  }

  Fabric fabric = launch_job();
  Module<Lookup> model = fabric.setup(Lookup(true), {.bucket_bytes = 32});
  Lookup plain{false};
  Tensor table = model.unwrap()->table;
};

HEDDLE_NEEDS(SparseGradients, kCpu, kOneNode);

TEST_F(SparseGradients, TrainAsInOneProcessWhetherOrNotTheOptimizerTakesThem) {
  expect_plain_training<optim::SGD>(optim::SGDOptions(0.5));
  expect_plain_training<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9));
  expect_plain_training<optim::SGD>(optim::SGDOptions(0.1).weight_decay(0.1));
  expect_plain_training<optim::Adagrad>(optim::AdagradOptions(0.05).eps(1e-3));
  expect_plain_training<optim::Adam>(optim::AdamOptions(0.05).eps(1e-3));
}

HEDDLE_NEEDS(SparseGradients.StaySparseAndHoldOnlyTheRowsInUse, kWholeGradients);

TEST_F(SparseGradients, StaySparseAndHoldOnlyTheRowsInUse) {
  for (int step = 0; step < 3; ++step) {
    model->zero_grad();
    plain.zero_grad();
    backward(step);
    ASSERT_TRUE(table.grad().is_sparse());
    EXPECT_TRUE(near(table.grad().to_dense(), plain.table.grad()));
    EXPECT_EQ(table.grad().coalesce()._nnz(), plain.table.grad().ne(0).any(1).sum().item<std::int64_t>());
  }
}

HEDDLE_NEEDS(SparseGradients.JoinAnotherRanksDenseGradient, kWholeGradients);

TEST_F(SparseGradients, JoinAnotherRanksDenseGradient) {
  backward(0);
  const Tensor head_only = model.unwrap()->head->bias.sum() * 0;
  fabric.backward(fabric.is_global_zero() ? head_only + table.square().sum() : head_only);
  (plain.table.square().sum() / fabric.world_size()).backward();
  EXPECT_TRUE(near(table.grad(), plain.table.grad()));

  model->zero_grad();
  plain.zero_grad();
  model.unwrap()->sparse = !fabric.is_global_zero();
  backward(2);
  EXPECT_TRUE(near(table.grad(), plain.table.grad()));
}

HEDDLE_NEEDS(SparseGradients.ReachAUserWrittenOptimizerThatAsksForThem, kWholeOptimizers, kSeveralRanks);

TEST_F(SparseGradients, ReachAUserWrittenOptimizerThatAsksForThem) {
  struct Custom : optim::SGD {
    using SGD::SGD;
  };
  for (const bool sparse : {true, false}) {
    auto optimizer = fabric.setup(Custom(model->parameters(), 0.1), {.sparse = sparse});
    backward(0);
    const std::string text = notices_of(fabric, [&] { optimizer.step(); });
    EXPECT_EQ(table.grad().is_sparse(), sparse);
    EXPECT_TRUE(sparse ? text.empty() : is_one_notice(text, {"\"table\"", ".sparse = true"})) << text;
  }
}

TEST_F(SparseGradients, CanBeAveragedByHand) {
  const Tensor own = torch::eye(3, fabric.device()) * fabric.global_rank();
  EXPECT_TRUE(near(fabric.all_reduce(own.to_sparse(1), Reduce::kMean), torch::eye(3) * (fabric.world_size() - 1) / 2));
}

HEDDLE_NEEDS(SparseGradients.AreAnnouncedOnceWhereTheyAreSharded, kShardedGradients);

TEST_F(SparseGradients, AreAnnouncedOnceWhereTheyAreSharded) {
  EXPECT_TRUE(is_one_notice(notices_of(fabric, [&] { backward(0), backward(2); }), {"\"table\"", "dense"}));
  EXPECT_TRUE(throws<UsageError>([&] { model->parameters()[0].grad().coalesce(); }, {"shards gradients"}));
}

struct Filter : nn::Module {
  Tensor forward(const Tensor& x) const { return torch::fft::irfft(torch::fft::rfft(x) * taps.conj()); }
  Tensor taps = register_parameter("taps", torch::full({4}, c10::complex<float>(1, 2)));
};

HEDDLE_NEEDS(ConjugateGradients, kCpu);

TEST(ConjugateGradients, AreClippedAndCheckedForOverflow) {
  for (const char* precision : {"32-true", "16-mixed"}) {
    auto fabric = launch_job(precision);
    const auto model = fabric.setup(Filter());
    auto optimizer = fabric.setup(optim::SGD(model->parameters(), 0.1));
    const Tensor joined = joined_batch(fabric, 0).data;
    fabric.backward(model(own_rows(fabric, joined)).square().mean());
    const Tensor norm = fabric.clip_gradients(optimizer, {.max_norm = 0.5});
    optimizer.step();

    const Filter plain;
    plain.forward(joined).square().mean().backward();
    const Tensor gradient = plain.taps.grad().resolve_conj();
    EXPECT_TRUE(near(norm, gradient.norm()));
    const Tensor expected = plain.taps.detach() - (0.1 * 0.5 * gradient / gradient.norm());
    EXPECT_TRUE(near(torch::view_as_real(weights_of(fabric, model)[0]), torch::view_as_real(expected)));
  }
}

}  // namespace
}  // namespace heddle::testing::gradient_kinds
