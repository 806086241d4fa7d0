#include "cpu/block_cache.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <span>
#include <thread>
#include <vector>

#include "os/platform.h"

namespace heddle::testing {
namespace {

constexpr std::size_t kMib = 1 << 20;

TEST(UnitBlockCache, NeverLendsAByteTwiceOnSeveralThreads) {
  BlockCache cache;
  cache.set_limits({.largest_block = kMib / 4, .spare = 40 * kMib});
  const auto churn = [&](int seed) {
    std::mt19937 random(seed);
    std::vector<std::span<std::byte>> held(12);
    for (int round = 0; round < 600; ++round) {
      const std::size_t slot = round < 588 ? random() % held.size() : round - 588;
      const auto mark = static_cast<std::byte>((16 * seed) + slot);
      if (const auto block = held[slot]; !block.empty()) {
        EXPECT_TRUE(block[0] == mark && std::memcmp(block.data(), block.data() + 1, block.size() - 1) == 0);
        cache.give_back(block.data(), block.size());
      }
      if (round >= 588) continue;
      const std::size_t bytes = 64 * (1 + (random() % 5000));
      held[slot] = {cache.take(bytes), bytes};
      std::memset(held[slot].data(), static_cast<int>(mark), bytes);
    }
  };
  std::thread other(churn, 1);
  churn(2);
  other.join();
}

TEST(UnitBlockCache, JoinsFreedNeighboursForALargerBlock) {
  BlockCache cache;
  cache.set_limits({.largest_block = 64 * kMib, .spare = 64 * kMib});
  const std::array blocks = {cache.take(kMib), cache.take(kMib), cache.take(kMib), cache.take(kMib)};
  for (const int index : {0, 2, 1}) cache.give_back(blocks[index], kMib);
  EXPECT_EQ(cache.take(3 * kMib), blocks[0]);
}

TEST(UnitBlockCache, KeepsNoMoreThanItsLimit) {
  const auto kept_of_160_mib = [](BlockCache::Limits limits) {
    BlockCache cache;
    cache.set_limits(limits);
    std::vector<std::byte*> blocks(20);
    for (std::byte*& block : blocks) std::memset(block = cache.take(8 * kMib), 1, 8 * kMib);
    const auto full = static_cast<double>(platform::host_memory().resident);
    for (std::byte* block : blocks) cache.give_back(block, 8 * kMib);
    return 160 - ((full - static_cast<double>(platform::host_memory().resident)) / kMib);
  };
  EXPECT_NEAR(kept_of_160_mib({.largest_block = 8 * kMib, .spare = 200 * kMib}), 160, 8);
  EXPECT_NEAR(kept_of_160_mib({.largest_block = 8 * kMib, .spare = 64 * kMib}), 64, 8);
  EXPECT_NEAR(kept_of_160_mib({.largest_block = kMib, .spare = 200 * kMib}), 0, 8);
}

}  // namespace
}  // namespace heddle::testing
