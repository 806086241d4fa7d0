#include <future>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "support/expect.h"
#include "support/job.h"
#include "support/notices.h"
#include "support/training.h"

namespace heddle::testing {
namespace {

namespace data = torch::data;
using Sequential = data::samplers::SequentialSampler;
using Ids = std::vector<std::int64_t>;

/// Sample i is a random number, with i as its target.
struct Numbered : data::Dataset<Numbered> {
  explicit Numbered(std::size_t samples, std::optional<std::size_t> bad = {}) : count(samples), broken(bad) {}
  data::Example<> get(std::size_t index) override {
    if (index == broken) throw std::runtime_error("sample is corrupt");
    const auto draw =
        torch::rand({}) + torch::randn({}) + torch::randperm(9)[0] + torch::dropout(torch::ones({}), 0.5, true);
    return {draw, torch::tensor(static_cast<std::int64_t>(index))};
  }
  std::optional<std::size_t> size() const override { return count; }
  std::size_t count;
  std::optional<std::size_t> broken;
};

auto numbered(std::size_t samples) { return Numbered(samples).map(data::transforms::Stack<>()); }

Ids ids_of(const torch::Tensor& tensor) {
  const auto host = tensor.cpu().flatten().contiguous();
  return {host.data_ptr<std::int64_t>(), host.data_ptr<std::int64_t>() + host.numel()};
}

Ids first(std::int64_t count) { return ids_of(torch::arange(count)); }

struct Loaders : ::testing::Test {
  Fabric fabric = launch_job();
  int ranks = fabric.world_size();

  /// How often each sample came in one pass, over all ranks.
  Ids visits(const DataLoader<Batch>& loader, std::int64_t samples) const {
    auto counts = torch::zeros({samples}, torch::kLong);
    std::size_t batches = 0;
    for (auto& batch : *loader) {
      counts += batch.target.cpu().bincount({}, samples);
      ++batches;
    }
    EXPECT_EQ(batches, loader.size());
    return ids_of(fabric.all_reduce(counts, Reduce::kSum));
  }

  /// The joined batches of one pass, end to end. All batches must be full.
  Ids global_order(const DataLoader<Batch>& loader) const {
    std::vector<torch::Tensor> steps;
    for (auto& batch : loader) steps.push_back(fabric.all_gather(batch.target));
    return ids_of(torch::stack(steps));
  }

  bool same_on_all_ranks(std::size_t value) const {
    return fabric.all_reduce(value, Reduce::kMin) == fabric.all_reduce(value, Reduce::kMax);
  }
};

HEDDLE_NEEDS(Loaders, kOneStrategy);

TEST_F(Loaders, Visit101SamplesOnceEach) {
  for (const std::size_t batch_size : {1, 2, 10, 50, 200}) {
    const auto loader = fabric.setup_dataloader<Sequential>(numbered(101), batch_size);
    EXPECT_EQ(visits(loader, 101), Ids(101, 1)) << batch_size;
    if (batch_size == 1) continue;
    const auto shuffled = fabric.setup_dataloader(numbered(101), data::DataLoaderOptions(batch_size).workers(2));
    EXPECT_EQ(visits(shuffled, 101), Ids(101, 1)) << batch_size;
    EXPECT_TRUE(same_on_all_ranks(loader.size()));
  }
}

TEST_F(Loaders, PadOnlyWhereTheyMustAndAsAsked) {
  const auto total = [](const Ids& counts) { return std::reduce(counts.begin(), counts.end()); };
  const std::int64_t padded = (7 + ranks - 1) / ranks * ranks;
  EXPECT_EQ(total(visits(fabric.setup_dataloader(numbered(7), 1), 7)), padded);
  EXPECT_EQ(total(visits(fabric.setup_dataloader<Sequential>(numbered(7), 1, {.tail = Tail::kPad}), 7)), padded);
  EXPECT_EQ(visits(fabric.setup_dataloader(numbered(7), 1, {.tail = Tail::kUneven}), 7), Ids(7, 1));
  EXPECT_EQ(total(visits(fabric.setup_dataloader(numbered(11), data::DataLoaderOptions(2).drop_last(true)), 11)),
            11 / (2 * ranks) * 2 * ranks);
}

TEST_F(Loaders, ShuffleBySeedAndEpochAloneWhateverTheWorldSize) {
  fabric.seed(5);
  const auto sharded = fabric.setup_dataloader(numbered(48), 12 / ranks);
  const auto whole = fabric.setup_dataloader(numbered(48), 48, {.shard = false});
  const Ids epoch0 = global_order(sharded);
  const Ids epoch1 = global_order(sharded);
  EXPECT_EQ(epoch0, ids_of(whole.begin()->target));
  EXPECT_EQ(epoch1, ids_of(whole.begin()->target));
  EXPECT_NE(epoch0, epoch1);
  EXPECT_NE(epoch0, first(48));
  const auto reseeded = fabric.setup_dataloader(numbered(48), 12 / ranks);
  fabric.seed(6);
  EXPECT_NE(global_order(reseeded), epoch0);
  EXPECT_EQ(global_order(fabric.setup_dataloader<Sequential>(numbered(48), 12 / ranks)), first(48));
}

TEST_F(Loaders, WithASeedOfTheirOwnIgnoreTheJobs) {
  const auto first_batch = [&](LoaderOptions options) {
    return *fabric.setup_dataloader(numbered(48), 12, options).begin();
  };
  fabric.seed(5);
  const Batch of_job = first_batch({});
  fabric.seed(6);
  const Batch own = first_batch({.seed = 5});
  EXPECT_EQ(ids_of(own.target), ids_of(of_job.target));
  EXPECT_TRUE(near(own.data, of_job.data, 0));
  const Batch other = first_batch({.seed = 7});
  EXPECT_NE(ids_of(other.target), ids_of(own.target));
  EXPECT_FALSE(near(other.data, own.data));
  EXPECT_EQ(ids_of(first_batch({.seed = 5 + fabric.global_rank()}).target), ids_of(own.target)) << "rank 0's counts";
}

TEST_F(Loaders, WarnOnceBeforeTheyRepeatOneThatHasGone) {
  const auto harmless = [&] {
    const auto kept = fabric.setup_dataloader(numbered(24), 12 / ranks);
    for (int epoch = 0; epoch < 2; ++epoch) {
      std::ignore = global_order(kept);
      std::ignore = global_order(fabric.setup_dataloader(numbered(12), 12 / ranks, {.seed = epoch}));
      std::ignore = global_order(fabric.setup_dataloader<Sequential>(numbered(12), 12 / ranks));
    }
    for (int trial = 0; trial < 2; ++trial) {
      fabric.seed(1);
      std::ignore = global_order(fabric.setup_dataloader(numbered(36), 12 / ranks));
    }
  };
  EXPECT_EQ(notices_of(fabric, harmless), "");
  std::set<Ids> orders;
  const auto rebuilt = [&] {
    for (int epoch = 0; epoch < 3; ++epoch)
      orders.insert(global_order(fabric.setup_dataloader(numbered(12), 12 / ranks)));
  };
  EXPECT_TRUE(is_one_notice(notices_of(fabric, rebuilt), {"loader_test.cpp", ".seed = epoch"}));
  EXPECT_EQ(orders.size(), 1);
}

TEST_F(Loaders, InSequenceNeedNoMemoryForTheirOrder) {
  const auto loader = fabric.setup_dataloader<Sequential>(numbered(std::size_t{1} << 44), 2);
  EXPECT_EQ(ids_of(fabric.all_gather(loader.begin()->target)), first(2L * ranks));
}

TEST_F(Loaders, AgreeOnAnOrderWhenRanksWereSeededDifferently) {
  torch::manual_seed(fabric.global_rank());
  EXPECT_EQ(visits(fabric.setup_dataloader(numbered(30), 4), 30), Ids(30, 1));
  fabric.seed(fabric.global_rank());
  EXPECT_EQ(visits(fabric.setup_dataloader(numbered(30), 4), 30), Ids(30, 1));
}

TEST_F(Loaders, RandomDrawsDependOnNeitherWorkersNorTheGlobalGenerator) {
  const auto draws = [&](std::size_t workers) {
    fabric.seed(1);
    std::vector<torch::Tensor> in_dataset;
    std::vector<torch::Tensor> in_loop;
    const auto loader = fabric.setup_dataloader<Sequential>(numbered(24), data::DataLoaderOptions(2).workers(workers));
    for (int epoch = 0; epoch < 2; ++epoch) {
      for (auto& batch : loader) {
        in_dataset.push_back(batch.data);
        in_loop.push_back(torch::rand({1}));
      }
    }
    fabric.seed(1);
    for (const auto& draw : in_loop) EXPECT_TRUE(near(draw, torch::rand({1}), 0));
    return torch::cat(in_dataset).cpu();
  };
  const auto without_workers = draws(0);
  EXPECT_TRUE(near(draws(3), without_workers, 0));
  const auto everywhere = fabric.all_gather(without_workers);
  EXPECT_EQ(std::get<0>(at::_unique(everywhere)).numel(), 48) << "no two ranks, steps or epochs repeat a draw";
}

TEST_F(Loaders, ADatasetsExceptionReachesTheLoopAtItsBatch) {
  for (const std::size_t workers : {0, 2}) {
    const auto loader = fabric.setup_dataloader<Sequential>(
        Numbered(10, 6), data::DataLoaderOptions(2).workers(workers), {.shard = false});
    int batches = 0;
    const auto read = [&] { std::ranges::for_each(loader, [&](auto&) { ++batches; }); };
    EXPECT_TRUE(throws<std::runtime_error>(read, {"sample is corrupt"}));
    EXPECT_EQ(batches, 3);
  }
}

TEST_F(Loaders, ATimeoutEscapesAStuckDataset) {
  auto release = std::make_shared<std::promise<void>>();
  const auto stall = [released = release->get_future().share()](Batch sample) {
    released.wait();
    return sample;
  };
  const auto loader = fabric.setup_dataloader(
      Numbered(4).map(data::transforms::Lambda<Batch>(stall)),
      data::DataLoaderOptions(1).workers(1).timeout(std::chrono::milliseconds(20)), {.shard = false});
  EXPECT_TRUE(throws<Error>([&] { std::ignore = loader.begin(); }, {"within 20 ms"}));
  release->set_value();
}

TEST_F(Loaders, ANewPassEndsTheOldOne) {
  const auto loader = fabric.setup_dataloader(numbered(40), data::DataLoaderOptions(2).workers(2));
  auto abandoned = loader.begin();
  EXPECT_EQ(visits(loader, 40), Ids(40, 1));
  EXPECT_TRUE(throws<UsageError>([&] { ++abandoned; }, {"two loaders"}));
}

TEST_F(Loaders, RefuseBatchesThatCannotBeMade) {
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.setup_dataloader(numbered(4), 0); }, {"at least 1"}));
  EXPECT_TRUE(throws<UsageError>(
      [&] { std::ignore = fabric.setup_dataloader(numbered(4), data::DataLoaderOptions(5).drop_last(true)); },
      {"drop all 4"}));
}

/// The even samples, in an order that no seed controls.
struct EvenSampler : data::samplers::SequentialSampler {
  explicit EvenSampler(std::size_t size) : SequentialSampler(size / 2), half(size / 2) {}
  void reset(std::optional<std::size_t> size) override {
    SequentialSampler::reset(size);
    shift = std::random_device()();
  }
  std::optional<std::vector<std::size_t>> next(std::size_t count) override {
    auto indices = SequentialSampler::next(count);
    if (indices) std::ranges::for_each(*indices, [&](std::size_t& index) { index = (index + shift) % half * 2; });
    return indices;
  }
  std::size_t half;
  std::size_t shift = 0;
};

TEST_F(Loaders, DivideTheOrderOfAUsersSampler) {
  const Ids evens = ids_of(1 - torch::arange(40) % 2);
  const auto by_type = fabric.setup_dataloader<EvenSampler>(numbered(40), 2);
  EXPECT_EQ(by_type.size(), (10 + ranks - 1) / ranks);
  EXPECT_EQ(visits(by_type, 40), evens);
  EXPECT_EQ(visits(fabric.setup_dataloader(numbered(40), EvenSampler(40), 2), 40), evens);
}

struct ShortBatchSampler : Sequential {
  using SequentialSampler::SequentialSampler;
  std::optional<std::vector<std::size_t>> next(std::size_t count) override {
    return SequentialSampler::next(count - 1);
  }
};

TEST_F(Loaders, RefuseASamplerWithItsOwnBatchSizes) {
  const auto loader = fabric.setup_dataloader<ShortBatchSampler>(numbered(8), 3, {.shard = false});
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = loader.begin(); }, {"its own sizes"}));
}

struct Countdown : data::datasets::StatefulDataset<Countdown, torch::Tensor> {
  std::optional<torch::Tensor> get_batch(std::size_t count) override {
    return left > 0 ? std::optional(torch::full({static_cast<std::int64_t>(count)}, left--)) : std::nullopt;
  }
  std::optional<std::size_t> size() const override { return std::nullopt; }
  void reset() override { left = 3; }
  void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  void load(torch::serialize::InputArchive& /*archive*/) override {}
  int left = 0;
};

struct Endless : data::datasets::StreamDataset<Endless, torch::Tensor> {
  torch::Tensor get_batch(std::size_t count) override {
    const std::int64_t start = std::exchange(next, next + count);
    return torch::arange(start, next);
  }
  std::optional<std::size_t> size() const override { return std::nullopt; }
  std::int64_t next = 0;
};

TEST_F(Loaders, ReadARanksOwnStreamOnceWhateverTheWorkers) {
  const auto options = data::DataLoaderOptions(2).workers(3);
  const auto read = [](const auto& loader) { return ids_of(torch::cat(std::vector(loader.begin(), loader.end()))); };
  const auto stateful = fabric.setup_dataloader(Countdown(), options, {.shard = false});
  EXPECT_EQ(read(stateful), (Ids{3, 3, 2, 2, 1, 1}));
  EXPECT_EQ(read(stateful), (Ids{3, 3, 2, 2, 1, 1}));
  EXPECT_EQ(read(fabric.setup_dataloader(Endless(), data::samplers::StreamSampler(5), options, {.shard = false})),
            first(5));
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.setup_dataloader(Endless(), 2, {.shard = false}); },
                                 {"StreamSampler"}));
}

struct Labels {
  torch::Tensor label;
  torch::Tensor mask;
  torch::Tensor lengths;
};
auto tensors(Labels& labels) { return std::tie(labels.label, labels.mask); }

using NestedBatch = std::pair<torch::Tensor, std::map<std::string, Labels>>;

struct NestedBatches : data::datasets::BatchDataset<NestedBatches, NestedBatch> {
  NestedBatch get_batch(c10::ArrayRef<std::size_t> indices) override {
    const auto ones = torch::ones({static_cast<std::int64_t>(indices.size())});
    return {ones, {{"task", {ones, ones > 0, ones}}}};
  }
  std::optional<std::size_t> size() const override { return 6; }
};

TEST_F(Loaders, PutEveryNestedTensorOnTheDevice) {
  const auto loader = fabric.setup_dataloader(NestedBatches(), 2);
  const auto [input, targets] = *loader.begin();
  EXPECT_EQ(input.device(), fabric.device());
  EXPECT_EQ(targets.at("task").label.device(), fabric.device());
  EXPECT_EQ(targets.at("task").mask.device(), fabric.device());
  EXPECT_TRUE(targets.at("task").lengths.is_cpu());
}

using SharedLoaders = Loaders;
HEDDLE_NEEDS(SharedLoaders, kSeveralRanks);

TEST_F(SharedLoaders, AnExtraPassOnOneRankIsCaughtInBackward) {
  const auto loader = fabric.setup_dataloader(numbered(12), 2);
  auto model = fabric.setup(torch::nn::PReLU());
  if (fabric.is_global_zero()) std::ignore = loader.begin();
  const auto loss = model(loader.begin()->data).sum();
  EXPECT_TRUE(throws<CommunicationError>([&] { fabric.backward(loss); }, {"epoch 0", "epoch 1"}));
}

TEST_F(SharedLoaders, RefuseAStreamAndDatasetsOfDifferentSizes) {
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.setup_dataloader(Countdown(), 2); }, {".shard = false"}));
  EXPECT_TRUE(throws<CommunicationError>(
      [&] { std::ignore = fabric.setup_dataloader(numbered(fabric.is_global_zero() ? 8 : 9), 2); },
      {"of 8 shuffled samples", "of 9 shuffled samples"}));
}

}  // namespace
}  // namespace heddle::testing
