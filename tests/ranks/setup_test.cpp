#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

namespace heddle::testing {
namespace {

namespace nn = torch::nn;

struct Setups : ::testing::Test {
  Fabric fabric = launch_job();
};

TEST_F(Setups, GiveEveryRankTheValuesOfRankZero) {
  auto bare = make_mlp(10 + fabric.global_rank());
  const auto count = bare->register_buffer("count", torch::tensor(fabric.global_rank() + 7));
  const auto model = fabric.setup(bare);
  EXPECT_TRUE(all_near(weights_of(fabric, model), make_mlp(10)->parameters(), 0));
  EXPECT_EQ(count.item<int>(), 7);
  EXPECT_EQ(count.device(), fabric.device());
  for (const auto& parameter : model->parameters()) EXPECT_EQ(parameter.device(), fabric.device());
}

TEST_F(Setups, RefuseAModelThatIsAlreadySetUpOrEmpty) {
  const nn::Linear layer(2, 2);
  const auto model = fabric.setup(layer);
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.setup(layer); }, {"already set up"}));
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.setup(model); }, {"already set up"}));
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = launch_job().setup(layer); }, {"already set up"}));
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.setup(nn::Linear(nullptr)); }, {"empty"}));
}

TEST_F(Setups, RefuseAnOptimizerOfAModelThatIsNotSetUp) {
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.setup(torch::optim::SGD(make_mlp()->parameters(), 0.1)); },
                                 {"parameter 0 (Float[9, 6])", "Set up the model first"}));
}

TEST_F(Setups, LetGoOfAModelThatTheProgramDropped) {
  const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> weight(
      fabric.setup(make_mlp())->parameters()[0].getIntrusivePtr());
  const auto next = fabric.setup(make_mlp());
  EXPECT_TRUE(weight.expired());
}

TEST_F(Setups, SeedGivesEachRankItsOwnRepeatableStream) {
  fabric.seed(3);
  const auto draws = fabric.all_gather(torch::rand({4}, fabric.device()));
  fabric.seed(3);
  EXPECT_TRUE(near(torch::rand({4}, fabric.device()), draws[fabric.global_rank()], 0));
  for (int rank = 1; rank < fabric.world_size(); ++rank) EXPECT_FALSE(near(draws[rank], draws[rank - 1]));
  const auto on_cpu = fabric.broadcast((fabric.seed(3), torch::rand({4})));
  torch::manual_seed(3);
  EXPECT_TRUE(near(on_cpu, torch::rand({4}), 0));
}

using DifferentModels = Setups;
HEDDLE_NEEDS(DifferentModels, kSeveralRanks);

TEST_F(DifferentModels, AreNamedOnEveryRank) {
  const bool last = fabric.global_rank() == fabric.world_size() - 1;
  EXPECT_TRUE(
      throws<UsageError>([&] { std::ignore = fabric.setup(nn::Linear(2, last ? 4 : 3)); },
                         {"rank 0 has parameter \"weight\" Float[3, 2]", "has parameter \"weight\" Float[4, 2]"}));
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.setup(nn::Linear(nn::LinearOptions(2, 2).bias(last))); },
                                 {"rank 0 has nothing more", "\"bias\""}));
}

}  // namespace
}  // namespace heddle::testing
