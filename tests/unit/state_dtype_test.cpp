#include "support/expect.h"
#include "support/job.h"
#include "support/scratch_folder.h"

namespace heddle::testing {
namespace {

/// To Heddle, a class derived from a stock optimizer is a user-written one.
struct DerivedSgd : torch::optim::SGD {
  using SGD::SGD;
};

TEST(UnitStateDtype, AUserWrittenOptimizersFp32StateSurvivesANewGroupAndALoad) {
  constexpr float kLostIn16Bits = 1 + 0x1p-20;
  for (const char* precision : {"16-true", "bf16-true"}) {
    SCOPED_TRACE(precision);
    auto fabric = launch_job(precision);
    const torch::nn::Linear layer(1, 1);
    const auto model = fabric.setup(layer);
    auto optimizer = fabric.setup(DerivedSgd(std::vector{layer->weight}, 0.1));
    auto made = std::make_unique<torch::optim::SGDParamState>();
    made->momentum_buffer(torch::full({1, 1}, kLostIn16Bits));
    optimizer.state()[layer->weight.unsafeGetTensorImpl()] = std::move(made);
    const auto momentum = [&] {
      const auto& state = *optimizer.state().at(layer->weight.unsafeGetTensorImpl());
      return static_cast<const torch::optim::SGDParamState&>(state).momentum_buffer().item<float>();
    };

    optimizer.add_param_group(std::vector{layer->bias});
    optimizer.step();  // without gradients it only takes in the new group
    EXPECT_EQ(momentum(), kLostIn16Bits);

    const ScratchFolder folder;
    fabric.save(folder.path() / "checkpoint", {{"optimizer", optimizer}});
    optimizer.state().clear();
    fabric.load(folder.path() / "checkpoint", {{"optimizer", optimizer}});
    EXPECT_EQ(momentum(), kLostIn16Bits);
  }
}

}  // namespace
}  // namespace heddle::testing
