#include "support/expect.h"
#include "support/job.h"
#include "support/training.h"

// These need the host-backed accelerator.
namespace heddle::testing {
namespace {

HEDDLE_NEEDS(Accelerators, kTestDevice);

TEST(Accelerators, GiveEachRankItsOwnDevice) {
  const auto fabric = launch_job();
  EXPECT_EQ(fabric.device(), torch::Device(torch::kPrivateUse1, static_cast<c10::DeviceIndex>(fabric.local_rank())));
  EXPECT_EQ(torch::ones({1}, torch::kPrivateUse1).device(), fabric.device());
}

TEST(Accelerators, AreChosenByIdAndRefusedWhenAbsent) {
  EXPECT_EQ(launch({.devices = "2,"}).device(), torch::Device(torch::kPrivateUse1, 2));
  EXPECT_TRUE(throws<UsageError>([] { std::ignore = launch({.devices = 5}); }, {"hostdev:4", "hostdev x 4"}));
}

TEST(Accelerators, AnAbsentKindIsRefusedWithTheReasonAndWhatThereIs) {
  EXPECT_TRUE(
      throws<UsageError>([] { std::ignore = launch({.accelerator = "tpu"}); }, {"no TPU backend", "hostdev x 4"}));
}

TEST(Accelerators, TakeTheirKernelOptionsOrLeaveThemAlone) {
  for (const bool on : {true, false}) {
    std::ignore = launch({.devices = 1, .tf32 = on, .cudnn_benchmark = on});
    std::ignore = launch({.devices = 1});
    EXPECT_EQ(at::globalContext().allowTF32CuBLAS(), on);
    EXPECT_EQ(at::globalContext().allowTF32CuDNN(), on);
    EXPECT_EQ(at::globalContext().benchmarkCuDNN(), on);
  }
}

TEST(Accelerators, ThrowOnAMissedMove) {
  auto fabric = launch_job();
  auto model = fabric.setup(make_mlp());
  EXPECT_TRUE(throws<c10::Error>([&] { model(torch::ones({1, 6})); }, {"same device"}));
}

TEST(Accelerators, ToDeviceReachesEveryKindOfNesting) {
  const auto fabric = launch_job();
  const auto t = torch::ones({2, 1});
  const torch::OrderedDict<std::string, std::optional<torch::Tensor>> ordered = {{"some", t}, {"none", std::nullopt}};
  const auto packed = torch::nn::utils::rnn::pack_sequence({t.narrow(0, 0, 1), t}, /*enforce_sorted=*/false);
  const auto [list, dictionary, example, sequence, number, undefined] = fabric.to_device(
      std::tuple(std::vector{std::array{t, t}}, ordered, torch::data::TensorExample(t), packed, 7, torch::Tensor()));
  EXPECT_EQ(list[0][1].device(), fabric.device());
  EXPECT_EQ(dictionary["some"].value_or(t).device(), fabric.device());
  EXPECT_FALSE(dictionary["none"].has_value());
  EXPECT_EQ(example.data.device(), fabric.device());
  EXPECT_EQ(sequence.data().device(), fabric.device());
  EXPECT_EQ(sequence.sorted_indices().device(), fabric.device());
  EXPECT_TRUE(sequence.batch_sizes().is_cpu());
  EXPECT_EQ(number, 7);
  EXPECT_FALSE(undefined.defined());
  EXPECT_TRUE(t.is_cpu());
}

}  // namespace
}  // namespace heddle::testing
