#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

// One model under every strategy, with and without recompute and tensor parallelism, against torch::nn layers.
namespace heddle::testing::transformer {
namespace {

namespace nn = heddle::nn;  // The other files of this folder mean torch::nn by it.

constexpr std::int64_t kVocabulary = 23;  // none of these divides by the rank counts
constexpr std::int64_t kWidth = 10;
constexpr std::int64_t kHidden = 19;

struct PlainLayers {
  using Embedding = torch::nn::Embedding;
  using Column = torch::nn::Linear;
  using Row = torch::nn::Linear;
  static Column head() { return Column(kWidth, kVocabulary); }
};

struct ParallelLayers {
  using Embedding = nn::VocabParallelEmbedding;
  using Column = nn::ColumnParallelLinear;
  using Row = nn::RowParallelLinear;
  static Column head() { return Column(kWidth, kVocabulary, nn::ColumnParallelOptions{.gather_output = true}); }
};

template <class Layers>
struct Block : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    const auto mixed = x + out(torch::softmax(x.matmul(x.transpose(1, 2)) / kWidth, -1).matmul(x));
    return mixed + down(torch::gelu(up(norm(mixed))));
  }
  typename Layers::Row out = register_module("out", typename Layers::Row(kWidth, kWidth));
  torch::nn::LayerNorm norm = register_module("norm", torch::nn::LayerNorm(torch::nn::LayerNormOptions({kWidth})));
  typename Layers::Column up = register_module("up", typename Layers::Column(kWidth, kHidden));
  typename Layers::Row down = register_module("down", typename Layers::Row(kHidden, kWidth));
};

template <class Layers>
struct Transformer : torch::nn::Module {
  explicit Transformer(bool recomputed = false) : recomputes(recomputed) {
    torch::manual_seed(8);
    tokens = register_module("tokens", typename Layers::Embedding(kVocabulary, kWidth));
    for (const char* name : {"first", "second"})
      blocks.push_back(register_module(name, std::make_shared<Block<Layers>>()));
    head = register_module("head", Layers::head());
    head->weight = tokens->weight;
  }
  torch::Tensor forward(const torch::Tensor& ids) {
    auto x = tokens(ids) / 4;
    for (const auto& block : blocks) x = recomputes ? recompute(block, x) : block->forward(x);
    return head(x).flatten(0, 1);
  }
  /// A gradient of a gradient, through every layer of a block.
  torch::Tensor penalty(const torch::Tensor& ids) {
    const auto x = tokens(ids) / 4;
    const auto y = recomputes ? recompute(blocks[0], x) : blocks[0]->forward(x);
    return torch::autograd::grad({y.square().sum()}, {x}, {}, true, /*create_graph=*/true)[0].square().mean();
  }

  bool recomputes;
  typename Layers::Embedding tokens = nullptr;
  std::vector<std::shared_ptr<Block<Layers>>> blocks;
  typename Layers::Column head = nullptr;
};

using Parallel = Transformer<ParallelLayers>;

torch::Tensor joined_ids(const Fabric& fabric, int step) {
  return torch::randint(kVocabulary, {2 * fabric.data_size(), 5}, at::detail::createCPUGenerator(step));
}

torch::Tensor next_token_loss(const torch::Tensor& logits, const torch::Tensor& ids) {
  return torch::nn::functional::cross_entropy(logits, ids.roll(1, 1).flatten());
}

/// What four clipped steps of SGD give.
struct TrainedTransformer {
  std::vector<torch::Tensor> norms;
  std::vector<torch::Tensor> weights;
  torch::Tensor unseen_logits;
};

constexpr int kTransformerSteps = 4;
constexpr int kUnseenBatch = 99;

torch::optim::SGD transformer_sgd(const std::vector<torch::Tensor>& parameters) {
  return torch::optim::SGD(parameters, torch::optim::SGDOptions(0.05).momentum(0.9));
}

TrainedTransformer train_plain_layers() {
  const auto fabric = launch_job();
  Transformer<PlainLayers> plain;
  auto optimizer = transformer_sgd(plain.parameters());
  std::vector<torch::Tensor> norms;
  for (int step = 0; step < kTransformerSteps; ++step) {
    const auto joined = joined_ids(fabric, step);
    optimizer.zero_grad();
    ((next_token_loss(plain.forward(joined), joined) + plain.penalty(joined)) / 8).backward();
    norms.push_back(torch::scalar_tensor(torch::nn::utils::clip_grad_norm_(plain.parameters(), 0.2)));
    optimizer.step();
  }
  const auto unseen = joined_ids(fabric, kUnseenBatch);
  Transformer<PlainLayers> untrained;
  EXPECT_FALSE(all_near(plain.parameters(), untrained.parameters(), 0.005)) << "nothing was learned";
  EXPECT_FALSE(near(plain.forward(unseen), untrained.forward(unseen), 0.5)) << "nothing was learned";
  return {norms, plain.parameters(), plain.forward(unseen)};
}

TrainedTransformer train_parallel_layers(const Options& job, bool recomputes, const ModuleOptions& options) {
  auto fabric = launch(job);
  auto model = fabric.setup([&] { return Parallel(recomputes); }, options);
  auto optimizer = fabric.setup(transformer_sgd(model->parameters()));
  std::vector<torch::Tensor> norms;
  for (int step = 0; step < kTransformerSteps; ++step) {
    const auto own = own_rows(fabric, joined_ids(fabric, step));
    optimizer.zero_grad();
    fabric.backward((next_token_loss(model(own), own) + model.call(&Parallel::penalty, own)) / 8);
    norms.push_back(fabric.clip_gradients(optimizer, {.max_norm = 0.2}));
    optimizer.step();
  }
  const torch::NoGradGuard evaluation;
  return {norms, weights_of(fabric, model), model(fabric.to_device(joined_ids(fabric, kUnseenBatch))).cpu()};
}

struct TransformerTolerances {
  double norms = 1e-5;
  double weights = 1e-5;
  double logits = 1e-5;
};

void expect_same_training(const TrainedTransformer& actual, const TrainedTransformer& expected,
                          const TransformerTolerances& tolerances = {}) {
  EXPECT_TRUE(all_near(actual.norms, expected.norms, tolerances.norms));
  EXPECT_TRUE(all_near(actual.weights, expected.weights, tolerances.weights));
  EXPECT_TRUE(near(actual.unseen_logits, expected.unseen_logits, tolerances.logits));
}

HEDDLE_NEEDS(Transformers, kWithOrWithoutTensorParallel);

TEST(Transformers, MatchPlainLayersInFp32) {
  const TrainedTransformer plain = train_plain_layers();
  for (const bool recomputes : {false, true}) {
    for (const ModuleOptions& options :
         {ModuleOptions{}, kSmallBuckets, ModuleOptions{.units = units_of<Block<ParallelLayers>>()}}) {
      expect_same_training(train_parallel_layers(job_options(), recomputes, options), plain);
    }
  }
}

void expect_mixed_precision_parity(Precision precision, bool recomputes, const ModuleOptions& options,
                                   const TransformerTolerances& from_fp32) {
  const TrainedTransformer trained = train_parallel_layers(job_options(precision), recomputes, options);
  expect_same_training(trained, train_plain_layers(), from_fp32);
  Options ddp = job_options(precision);
  ddp.strategy = "ddp";
  ddp.shard_size.reset();
  SCOPED_TRACE("against ddp");
  // The last bit of one weight can move a logit by a whole 16-bit step, so only the logits keep their tolerance.
  expect_same_training(trained, train_parallel_layers(ddp, /*recomputes=*/false, {}),
                       {.norms = 1e-4, .weights = 1e-5, .logits = from_fp32.logits});
}

TEST(Transformers, MatchDdpAndStayWithinRoundingOfFp32UnderMixedPrecision) {
  // Training moves the weights by about 0.01. Logits reach about 10, and bf16 keeps 8 bits of them, fp16 11.
  expect_mixed_precision_parity("bf16-mixed", true, kSmallBuckets, {.norms = 0.015, .weights = 3e-4, .logits = 0.1});
  expect_mixed_precision_parity("16-mixed", false, {.units = units_of<Block<ParallelLayers>>()},
                                {.norms = 1e-3, .weights = 5e-5, .logits = 0.015});
}

HEDDLE_NEEDS(TensorParallel, kTensorParallel);

TEST(TensorParallel, GivesEachRankItsPartAndEachGroupOneBatchAndOneStream) {
  auto fabric = launch_job();
  const int degree = fabric.world_size() / fabric.data_size();
  const auto model = fabric.setup(nn::ColumnParallelLinear(3, 2 * degree));
  EXPECT_EQ(model->parameters()[0].sizes(), (torch::IntArrayRef{2, 3}));
  EXPECT_EQ(fabric.data_rank(), fabric.global_rank() / degree);

  fabric.seed(4);
  std::ignore = fabric.setup([] { return torch::nn::Linear(2, 2); });  // which must not part a group's streams
  const auto loader = fabric.setup_dataloader(torch::data::datasets::TensorDataset(torch::arange(40.0)), 1);
  const auto seen = fabric.all_gather(torch::stack({loader.begin()->at(0).data.cpu(), torch::rand({})}));
  for (int rank = 1; rank < fabric.world_size(); ++rank) {
    EXPECT_EQ(seen[rank].eq(seen[rank - 1]).sum().item<int>(), rank % degree == 0 ? 0 : 2);
  }
}

TEST(TensorParallel, LayersAreWholeInTheFullParameterScope) {
  auto fabric = launch_job();
  const auto model = fabric.setup(nn::RowParallelLinear(5, 1, nn::RowParallelOptions{.bias = false}));
  const auto x = torch::arange(5.0, fabric.device());
  fabric.with_full_parameters(model, [&] {
    if (!fabric.is_global_zero()) return;
    model->parameters()[0].detach().copy_(x);
    EXPECT_EQ(model(x).item<double>(), 30);
  });
  EXPECT_EQ(model(x).item<double>(), 30);
  EXPECT_LT(model->parameters()[0].size(1), 5);
}

TEST(TensorParallel, AnUndividedParameterOnDividedFeaturesIsAnError) {
  auto fabric = launch_job();
  torch::manual_seed(1);
  const auto model = fabric.setup(torch::nn::Sequential(nn::ColumnParallelLinear(3, 12), torch::nn::PReLU()));
  auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 0.1));
  fabric.backward(model(torch::ones({1, 3}, fabric.device())).sum());
  EXPECT_TRUE(throws<UsageError>([&] { optimizer.step(); }, {"drift apart"}));
}

TEST(TensorParallel, RefusesWhatItCannotDivide) {
  auto fabric = launch_job();
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.setup(nn::ColumnParallelLinear(3, 1)); }, {"1 features"}));
  const nn::VocabParallelEmbedding tokens(8, 8);
  nn::RowParallelLinear head(8, 8);
  head->weight = tokens->weight;
  EXPECT_TRUE(
      throws<UsageError>([&] { std::ignore = fabric.setup(torch::nn::Sequential(tokens, head)); }, {"differently"}));
  const auto embedding = fabric.setup(nn::VocabParallelEmbedding(8, 2));
  EXPECT_TRUE(
      throws<UsageError>([&] { std::ignore = fabric.setup(torch::optim::LBFGS(embedding->parameters())); }, {"LBFGS"}));
}

// On CUDA a bad id is a device-side assert, which no process survives.
HEDDLE_NEEDS(TensorParallel.RefusesAnIdBeyondTheVocabulary, kNoCuda);
TEST(TensorParallel, RefusesAnIdBeyondTheVocabulary) {
  auto fabric = launch_job();
  const auto embedding = fabric.setup(nn::VocabParallelEmbedding(8, 2));
  EXPECT_THROW(embedding(fabric.to_device(torch::tensor({8}))).cpu(), c10::Error);
}

}  // namespace
}  // namespace heddle::testing::transformer
