#include <limits>
#include <map>
#include <thread>
#include <unordered_map>

#include "support/expect.h"
#include "support/job.h"

namespace heddle::testing {
namespace {

struct Collectives : ::testing::Test {
  Fabric fabric = launch_job();
  int rank = fabric.global_rank();
  int ranks = fabric.world_size();

  torch::Tensor values_of(int source, std::int64_t size) const {
    return torch::randint(-20, 20, {size}, at::detail::createCPUGenerator(source), torch::kFloat);
  }
  torch::Tensor values_of_all(std::int64_t size) const {
    std::vector<torch::Tensor> rows;
    rows.reserve(ranks);
    for (int source = 0; source < ranks; ++source) rows.push_back(values_of(source, size));
    return torch::stack(rows);
  }
};

// Around the sizes at which the shared-memory backend changes method or needs another round.
constexpr std::array<std::int64_t, 8> kSizes = {0, 1, 17, 8192, 8193, 262143, 262145, 700001};

HEDDLE_NEEDS(Collectives, kOneStrategy);

TEST_F(Collectives, AllReduceMatchesArithmeticAtEverySize) {
  for (const std::int64_t size : kSizes) {
    const auto own = fabric.to_device(values_of(rank, size));
    const auto all = values_of_all(size);
    EXPECT_TRUE(near(fabric.all_reduce(own, Reduce::kSum), all.sum(0), 0)) << size;
    EXPECT_TRUE(near(fabric.all_reduce(own, Reduce::kMean), all.mean(0))) << size;
    EXPECT_TRUE(near(fabric.all_reduce(own, Reduce::kMin), all.amin(0), 0)) << size;
    EXPECT_TRUE(near(fabric.all_reduce(own, Reduce::kMax), all.amax(0), 0)) << size;
    EXPECT_TRUE(near(own, values_of(rank, size), 0)) << "the input changed";
  }
}

TEST_F(Collectives, GatherAndBroadcastCarryEverySize) {
  for (const std::int64_t size : kSizes) {
    const auto own = fabric.to_device(values_of(rank, size));
    EXPECT_TRUE(near(fabric.all_gather(own), values_of_all(size), 0)) << size;
    EXPECT_TRUE(near(fabric.broadcast(own, ranks - 1), values_of(ranks - 1, size), 0)) << size;
    EXPECT_TRUE(near(own, values_of(rank, size), 0)) << "the input changed";
  }
}

TEST_F(Collectives, KeepDtypeAndDeviceAndTakeAnyStrides) {
  for (const auto dtype : {torch::kHalf, torch::kBFloat16, torch::kDouble, torch::kComplexFloat, torch::kInt8,
                           torch::kInt16, torch::kInt32, torch::kInt64}) {
    const auto own = fabric.to_device(values_of(rank, 6).to(dtype)).view({2, 3}).t();
    const auto all = values_of_all(6).view({ranks, 2, 3}).transpose(1, 2);
    const auto sum = fabric.all_reduce(own, Reduce::kSum);
    EXPECT_EQ(sum.scalar_type(), dtype);
    EXPECT_EQ(sum.device(), fabric.device());
    EXPECT_TRUE(near(sum, all.sum(0), 0)) << dtype;
    EXPECT_TRUE(near(fabric.all_gather(own), all, 0)) << dtype;
    EXPECT_TRUE(near(fabric.broadcast(own), all[0], 0)) << dtype;
  }
}

TEST_F(Collectives, MeanOfIntegersIsNeverTruncated) {
  const auto mean = fabric.all_reduce(torch::tensor(rank + 1), Reduce::kMean);
  EXPECT_TRUE(mean.is_floating_point());
  EXPECT_EQ(mean.item<double>(), (ranks + 1) / 2.0);
  EXPECT_EQ(fabric.all_reduce(rank + 1.0, Reduce::kMean), (ranks + 1) / 2.0);
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.all_reduce(rank + 1, Reduce::kMean); }, {"double"}));
}

TEST_F(Collectives, NarrowDtypesAreRightBeyondTheirFirstMillionElements) {
  const int size = fabric.world_size();
  const auto pattern = torch::arange((1 << 20) + 1001) % 7;
  const auto own = fabric.to_device((pattern + fabric.global_rank()).to(torch::kByte));
  const auto sum = (pattern * size) + (size * (size - 1) / 2);
  EXPECT_TRUE(fabric.all_reduce(own, Reduce::kSum).cpu().equal(sum.to(torch::kByte)));
  EXPECT_TRUE(fabric.all_reduce(own, Reduce::kMean).cpu().equal(sum / size));
  EXPECT_TRUE(fabric.all_reduce(own.to(torch::kHalf), Reduce::kMin).cpu().equal(pattern.to(torch::kHalf)));
}

TEST_F(Collectives, NumbersKeepAllTheirBits) {
  const std::int64_t large = (std::int64_t{1} << 60) + 1;
  EXPECT_EQ(fabric.all_reduce(large, Reduce::kSum), large * ranks);
  EXPECT_EQ(fabric.all_reduce(~std::uint64_t{0} - rank, Reduce::kMin), ~std::uint64_t{0} - (ranks - 1));
  EXPECT_EQ(fabric.broadcast(0.1 + rank), 0.1);
  EXPECT_TRUE(fabric.all_reduce(rank == 0, Reduce::kMax));
  EXPECT_EQ(fabric.all_reduce(rank == 0, Reduce::kMin), ranks == 1);
  EXPECT_EQ(fabric.all_reduce(torch::tensor(true), Reduce::kSum).item<int>(), ranks);
  EXPECT_EQ(fabric.all_reduce(torch::tensor(60000.0, torch::kHalf), Reduce::kMean).item<double>(), 60000);
}

TEST_F(Collectives, NanOnOneRankSurvivesMinAndMax) {
  const double own = rank == ranks - 1 ? std::numeric_limits<double>::quiet_NaN() : 1.0;
  for (const Reduce op : {Reduce::kMin, Reduce::kMax}) {
    EXPECT_TRUE(std::isnan(fabric.all_reduce(own, op)));
    EXPECT_TRUE(fabric.all_reduce(torch::tensor(own), op).isnan().item<bool>());
  }
}

TEST_F(Collectives, ReachEveryLeafOfATree) {
  std::unordered_map<std::string, std::pair<torch::Tensor, int>> tree;
  for (int i = 0; i < 5; ++i) {
    const int key = (i + rank) % 5;  // inserted in another order on each rank
    tree[std::to_string(key)] = {torch::tensor(key), key};
  }
  for (const auto& [key, sums] : fabric.all_reduce(tree, Reduce::kSum)) {
    EXPECT_EQ(sums.first.item<int>(), std::stoi(key) * ranks);
    EXPECT_EQ(sums.second, std::stoi(key) * ranks);
  }
  const auto from_last = fabric.broadcast(std::tuple(std::string(rank + 1, 'x'), std::vector{rank, 7}), ranks - 1);
  EXPECT_EQ(from_last, std::tuple(std::string(ranks, 'x'), std::vector{ranks - 1, 7}));
  EXPECT_EQ(fabric.broadcast(rank == 0 ? "run-1" : ""), "run-1");
}

TEST_F(Collectives, BroadcastRefusesARankThatDoesNotExist) {
  EXPECT_TRUE(
      throws<UsageError>([&] { std::ignore = fabric.broadcast(1, ranks); }, {"no rank " + std::to_string(ranks)}));
}

TEST_F(Collectives, RankZeroFinishesFirst) {
  using Clock = std::chrono::steady_clock;
  std::int64_t started = 0;
  std::int64_t finished = 0;
  fabric.rank_zero_first([&] {
    started = Clock::now().time_since_epoch().count();
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
    finished = Clock::now().time_since_epoch().count();
  });
  const std::int64_t zero_finished = fabric.broadcast(finished);
  EXPECT_GT(started, 0);
  EXPECT_EQ(started >= zero_finished, rank != 0);
}

TEST_F(Collectives, AFailureInRankZeroFirstReachesEveryRank) {
  int runs = 0;
  const auto fail = [&] {
    ++runs;
    throw std::runtime_error("no space left");
  };
  EXPECT_TRUE(throws<std::runtime_error>([&] { fabric.rank_zero_first(fail); }, {"no space left"}));
  EXPECT_EQ(runs, rank == 0 ? 1 : 0);
}

using Disagreement = Collectives;
HEDDLE_NEEDS(Disagreement, kSeveralRanks, kOneStrategy);

TEST_F(Disagreement, OverShapeOrDtypeNamesBothSides) {
  const auto reduce = [&](const torch::Tensor& value) { std::ignore = fabric.all_reduce(value, Reduce::kSum); };
  EXPECT_TRUE(
      throws<CommunicationError>([&] { reduce(torch::ones({rank == 0 ? 2 : 3})); },
                                 {"rank 0: all_reduce (sum) of Float[2]", "Float[3]", "collectives_test.cpp:"}));
  EXPECT_TRUE(throws<CommunicationError>([&] { reduce(torch::ones({1}, rank == 0 ? torch::kFloat : torch::kInt)); },
                                         {"Float[1]", "Int[1]"}));
  EXPECT_EQ(fabric.all_reduce(1, Reduce::kSum), ranks) << "the job goes on";
}

TEST_F(Disagreement, OverTheKindOfCallOrTheKeysNamesBothSides) {
  EXPECT_TRUE(throws<CommunicationError>([&] { rank == 0 ? fabric.barrier() : void(fabric.broadcast(1)); },
                                         {"rank 0: barrier", "broadcast from rank 0"}));
  const std::map<std::string, double> metrics = {{rank == 0 ? "loss" : "accuracy", 1.0}};
  EXPECT_TRUE(throws<CommunicationError>([&] { std::ignore = fabric.all_reduce(metrics, Reduce::kMean); },
                                         {"'loss'", "'accuracy'"}));
}

TEST_F(Disagreement, OverTheLineMattersForReductionsUnlessTheyShareACallSite) {
  const auto on_two_lines = [&] {
    if (rank == 0) return fabric.all_reduce(1.0, Reduce::kSum);
    return fabric.all_reduce(2.0, Reduce::kSum);
  };
  EXPECT_TRUE(throws<CommunicationError>(on_two_lines, {"CallSite"}));
  const CallSite site = CallSite::current();
  if (rank == 0) {
    EXPECT_EQ(fabric.all_reduce(0, Reduce::kSum, site), ranks - 1);
    EXPECT_EQ(fabric.broadcast(5), 5);
  } else {
    EXPECT_EQ(fabric.all_reduce(1, Reduce::kSum, site), ranks - 1);
    EXPECT_EQ(fabric.broadcast(0), 5);
  }
}

TEST_F(Disagreement, ASumThatDoesNotFitIsAnError) {
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.all_reduce(2'000'000'000, Reduce::kSum); }, {"int64_t"}));
  EXPECT_TRUE(throws<UsageError>(
      [&] { std::ignore = fabric.all_reduce(torch::tensor(200, torch::kByte), Reduce::kSum); }, {"kLong"}));
}

}  // namespace
}  // namespace heddle::testing
