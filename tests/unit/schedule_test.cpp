#include "data/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>

namespace heddle {
namespace {

void check_epoch(std::size_t samples, std::size_t batch_size, std::size_t ranks) {
  SCOPED_TRACE(::testing::Message() << samples << " samples, batch " << batch_size << ", " << ranks << " ranks");
  std::vector<std::size_t> order(samples);
  std::iota(order.begin(), order.end(), 0);
  const Schedule schedule({samples, batch_size, ranks, /*drop_last=*/false, /*pad=*/false});
  const std::size_t steps = (samples + (ranks * batch_size) - 1) / (ranks * batch_size);
  ASSERT_EQ(schedule.batches_of(0), steps);
  if (samples >= steps * ranks) {
    EXPECT_EQ(schedule.batches_of(ranks - 1), steps);
  }
  std::vector<std::size_t> seen;
  for (std::size_t step = 0; step < steps; ++step) {
    for (std::size_t rank = 0; rank < ranks && step < schedule.batches_of(rank); ++rank) {
      const auto batch = schedule.batch(order, step, rank);
      EXPECT_LE(batch.size(), batch_size);
      EXPECT_GE(batch.size(), step + 2 < steps ? batch_size : 1);
      const std::size_t in_last_two = samples - ((std::max<std::size_t>(steps, 2) - 2) * ranks * batch_size);
      if (ranks > 1 && batch_size > 2 && steps > 1 && in_last_two >= 4 * ranks) {
        EXPECT_GE(batch.size(), 2);
      }
      seen.insert(seen.end(), batch.begin(), batch.end());
    }
  }
  EXPECT_EQ(seen, order);
  EXPECT_EQ(Schedule({samples, batch_size, ranks, false, /*pad=*/true}).batches_of(ranks - 1), steps);
}

TEST(UnitSchedule, DealsEverySampleOnceInOrderForEverySmallShape) {
  for (std::size_t samples = 0; samples <= 70; ++samples) {
    for (std::size_t batch_size = 1; batch_size <= 6; ++batch_size) {
      for (std::size_t ranks = 1; ranks <= 5; ++ranks) check_epoch(samples, batch_size, ranks);
    }
  }
}

TEST(UnitSchedule, MovesSamplesToTheLastStepOnlyIfARankWouldGetOneOrNone) {
  const auto in_last_step = [](std::size_t samples, std::size_t batch_size, std::size_t ranks) {
    return samples - Schedule({samples, batch_size, ranks, /*drop_last=*/false, /*pad=*/true}).start_of(1);
  };
  EXPECT_EQ(in_last_step(35, 16, 2), 17);
  EXPECT_EQ(in_last_step(36, 16, 2), 4);
  EXPECT_EQ(in_last_step(33, 32, 1), 1);
  EXPECT_EQ(in_last_step(7, 2, 2), 3) << "no division gives every rank two";
}

TEST(UnitSchedule, ShufflesUniformly) {
  std::map<std::vector<std::size_t>, int> counts;
  for (int epoch = 0; epoch < 6000; ++epoch) ++counts[shuffled_order(3, 0, epoch)];
  EXPECT_EQ(counts.size(), 6);
  for (const auto& [order, count] : counts) EXPECT_NEAR(count, 1000, 120);  // four standard deviations
}

}  // namespace
}  // namespace heddle
