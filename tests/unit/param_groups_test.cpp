#include "support/notices.h"
#include "support/scratch_folder.h"

namespace heddle::testing::param_groups {
namespace {

struct Unfreezing {
  explicit Unfreezing(Fabric& job) : fabric(job) {}

  void add_group() { optimizer.add_param_group(std::vector{layer->parameters()[1]}); }
  void step() {
    layer->zero_grad();
    fabric.backward(layer(torch::ones({1, 2})).square().sum());
    optimizer.step();
  }
  State state() { return {{"model", layer}, {"optimizer", optimizer}}; }

  Fabric& fabric;
  Module<torch::nn::LinearImpl> layer = fabric.setup(torch::nn::Linear(2, 2));
  Optimizer<torch::optim::Adam> optimizer = fabric.setup(torch::optim::Adam(std::vector{layer->parameters()[0]}, 0.1));
};

TEST(UnitParamGroups, ALoadSaysWhenToAddThemAndThenResumesExactly) {
  auto fabric = launch_job();
  const ScratchFolder scratch;
  Unfreezing first(fabric);
  first.step();
  fabric.save(scratch.path() / "one", first.state());
  first.add_group();
  first.step();
  fabric.save(scratch.path() / "two", first.state());
  first.step();

  Unfreezing resumed(fabric);
  EXPECT_THAT([&] { fabric.load(scratch.path() / "two", resumed.state()); },
              ::testing::ThrowsMessage<CheckpointError>(
                  ::testing::AllOf(::testing::HasSubstr("is 2 in the file, and 1 here. Add the groups first"),
                                   ::testing::Not(::testing::HasSubstr("strict")))));
  const auto load_what_fits = [&] { fabric.load(scratch.path() / "two", resumed.state(), {.strict = false}); };
  EXPECT_TRUE(is_one_notice(notices_of(fabric, load_what_fits), {"not loaded", "add_param_group"}));
  resumed.add_group();
  EXPECT_TRUE(throws<CheckpointError>([&] { fabric.load(scratch.path() / "one", resumed.state()); }, {"Load first"}));
  fabric.load(scratch.path() / "two", resumed.state());
  resumed.step();
  EXPECT_TRUE(all_near(resumed.layer->parameters(), first.layer->parameters(), 0));
}

}  // namespace
}  // namespace heddle::testing::param_groups
