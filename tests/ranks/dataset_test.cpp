#include <map>
#include <memory>
#include <set>

#include "support/expect.h"
#include "support/job.h"

namespace heddle::testing {
namespace {

namespace data = torch::data;
using ::testing::ElementsAre;

struct Record {
  torch::Tensor tokens;
  std::map<std::string, torch::Tensor> labels;
  std::optional<torch::Tensor> weights;
  std::string language;
};
auto tensors(Record& record) { return std::tie(record.tokens, record.labels, record.weights, record.language); }

/// Sample `i` is `i`. It cannot be copied.
struct Counter : data::Dataset<Counter> {
  explicit Counter(std::optional<std::size_t> count) : length(std::make_unique<std::optional<std::size_t>>(count)) {}
  data::Example<> get(std::size_t index) override {
    const torch::Tensor value = torch::tensor(static_cast<std::int64_t>(index));
    return {value, value};
  }
  [[nodiscard]] std::optional<std::size_t> size() const override { return *length; }

  std::unique_ptr<std::optional<std::size_t>> length;
};

template <class Parts>
std::vector<std::size_t> sizes_of(const Parts& parts) {
  std::vector<std::size_t> sizes;
  sizes.reserve(parts.size());
  for (const auto& part : parts) sizes.push_back(part.size().value());
  return sizes;
}

TEST(UnitTensorDataset, GivesTheRowsAskedForOfStridedTensors) {
  const torch::Tensor table = torch::arange(12).view({4, 3});
  TensorDataset dataset(table.slice(1, 0, 2), table.select(1, 2));
  EXPECT_EQ(dataset.size(), 4);
  const data::Example<> batch = dataset.get_batch({3, 0, 3});
  EXPECT_TRUE(batch.data.equal(torch::tensor({{9, 10}, {0, 1}, {9, 10}})));
  EXPECT_TRUE(batch.target.equal(torch::tensor({11, 2, 11})));
  batch.data.zero_();
  EXPECT_TRUE(table.equal(torch::arange(12).view({4, 3})));
}

TEST(UnitTensorDataset, TakesAnyTensorTree) {
  const torch::Tensor rows = torch::arange(5);
  const Record record = TensorDataset(Record{rows, {{"twice", 2 * rows}}, {}, "cy"}).get_batch({4, 1});
  EXPECT_TRUE(record.tokens.equal(torch::tensor({4, 1})));
  EXPECT_TRUE(record.labels.at("twice").equal(torch::tensor({8, 2})));
  EXPECT_FALSE(record.weights);
  EXPECT_EQ(record.language, "cy");
  EXPECT_TRUE(TensorDataset(rows).get_batch({2, 3}).equal(torch::tensor({2, 3})));
  EXPECT_TRUE(TensorDataset(std::pair(rows, -rows), rows).get_batch({2, 3}).data.second.equal(torch::tensor({-2, -3})));
}

TEST(UnitTensorDataset, ServesLibTorchsOwnLoader) {
  const auto loader = data::make_data_loader<data::samplers::SequentialSampler>(TensorDataset(torch::arange(5)), 2);
  const std::vector<torch::Tensor> batches(loader->begin(), loader->end());
  EXPECT_TRUE(all_near(batches, torch::arange(5).split(2), 0));
}

TEST(UnitTensorDataset, MapsWholeBatchesAsDoesItsSubset) {
  const data::transforms::BatchLambda<data::Example<>, torch::Tensor> add(
      [](const data::Example<>& batch) { return batch.data + batch.target; });
  const TensorDataset dataset(torch::arange(4), 10 * torch::arange(4));
  EXPECT_TRUE(dataset.map(add).get_batch({3, 1}).equal(torch::tensor({33, 11})));
  EXPECT_TRUE(Subset(dataset, {2, 3}).map(add).get_batch({1, 0}).equal(torch::tensor({33, 22})));
}

TEST(UnitTensorDataset, RefusesTensorsWithoutARowPerSample) {
  EXPECT_TRUE(throws<UsageError>([] { std::ignore = TensorDataset(torch::ones({4, 2}), torch::ones(3)); },
                                 {"[4, 2]", "[3]", "first dimension"}));
  EXPECT_TRUE(throws<UsageError>([] { std::ignore = TensorDataset(torch::ones({})); }, {"scalar"}));
  EXPECT_TRUE(throws<UsageError>([] { std::ignore = TensorDataset(Record()); }, {"no tensor"}));
}

TEST(UnitRandomSplit, DealsEachSampleOnceInTheSizesThatPythonGives) {
  auto parts = random_split(TensorDataset(torch::arange(11)), {0.5, 0.25, 0.25}, 7);
  EXPECT_THAT(sizes_of(parts), ElementsAre(6, 3, 2));
  std::set<std::size_t> seen;
  for (auto& part : parts) {
    seen.insert(part.indices().begin(), part.indices().end());
    EXPECT_EQ(part.get_batch({1, 0})[0].item<std::int64_t>(), part.indices()[1]);
  }
  EXPECT_THAT(seen, ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10));
  EXPECT_THAT(sizes_of(random_split(Counter(11), {2, 9}, 7)), ElementsAre(2, 9));
  EXPECT_THAT(sizes_of(random_split(Counter(11), {0.0, 0.5, 0.5}, 7)), ElementsAre(0, 6, 5));
  EXPECT_EQ(Subset(Counter(11), {4, 9}).get_batch({1})[0].data.item<int>(), 9);
}

TEST(UnitRandomSplit, FollowsItsOwnSeedAndLeavesLibTorchsAlone) {
  const auto first_part = [](std::uint64_t seed) { return random_split(Counter(40), {20, 20}, seed)[0].indices(); };
  const torch::Tensor before = at::detail::getDefaultCPUGenerator().get_state();
  EXPECT_EQ(first_part(1), first_part(1));
  EXPECT_NE(first_part(1), first_part(2));
  EXPECT_TRUE(before.equal(at::detail::getDefaultCPUGenerator().get_state()));
}

TEST(UnitRandomSplit, RefusesSharesThatDoNotFit) {
  EXPECT_TRUE(throws<UsageError>([] { std::ignore = random_split(Counter(9), {0.5, 0.4}, 0); }, {"sum to 0.9"}));
  EXPECT_TRUE(throws<UsageError>([] { std::ignore = random_split(Counter(9), {8, 2}, 0); }, {"dataset's 9 samples"}));
  EXPECT_TRUE(throws<UsageError>([] { std::ignore = random_split(Counter(9), {10, -1}, 0); }, {"is -1"}));
  EXPECT_TRUE(throws<UsageError>([] { std::ignore = random_split(Counter(9), {0.99, 0.01}, 0); }, {"0.01", "empty"}));
  EXPECT_TRUE(throws<UsageError>([] { std::ignore = random_split(Counter({}), {0.5, 0.5}, 0); }, {"size()"}));
  EXPECT_TRUE(throws<UsageError>([] { random_split(Counter(9), {7, 2}, 0)[1].get_batch({0, 2}); }, {"Sample 2"}));
}

TEST(Datasets, TheRanksLoadEverySampleOfASplitOnce) {
  auto fabric = launch_job();
  fabric.seed(3);
  const auto visits_in = [&](auto dataset) {
    torch::Tensor visits = torch::zeros(30);
    for (auto& batch : fabric.setup_dataloader(std::move(dataset), data::DataLoaderOptions(3).workers(2))) {
      EXPECT_EQ(batch.target.device(), fabric.device());
      visits += batch.target.cpu().bincount({}, 30);
    }
    return fabric.all_reduce(visits, Reduce::kSum);
  };
  auto [train, held_out] = random_split(TensorDataset(torch::ones(30), torch::arange(30)), {0.7, 0.3}, 5);
  const torch::Tensor in_train = visits_in(train);
  EXPECT_TRUE(near(in_train + visits_in(held_out), torch::ones(30), 0));
  EXPECT_TRUE(near(visits_in(random_split(Counter(30), {21, 9}, 5)[0].map(data::transforms::Stack<>())), in_train, 0));
}

TEST(Datasets, TensorsMayAlreadyBeOnTheDevice) {
  auto fabric = launch_job();
  const torch::Tensor batch = TensorDataset(fabric.to_device(torch::arange(5.0))).get_batch({4, 2});
  EXPECT_EQ(batch.device(), fabric.device());
  EXPECT_TRUE(near(batch, torch::tensor({4, 2}), 0));
}

}  // namespace
}  // namespace heddle::testing
