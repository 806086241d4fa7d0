#include <gmock/gmock.h>

#include <thread>

#include "base/text.h"
#include "comm/messages.h"
#include "support/host_device.h"
#include "support/notices.h"
#include "support/scratch_folder.h"
#include "support/training.h"

// What NCCL would be asked to do, seen through the test device's stand-in.
namespace heddle::testing::device_backends {
namespace {

using namespace std::chrono_literals;
using host_device::Message;
using host_device::take_messages;

HEDDLE_NEEDS(DeviceBackends, kTestDevice, kSeveralRanks);

std::vector<Message> only(const std::string& collective, std::vector<Message> messages) {
  std::erase_if(messages, [&](const Message& message) { return !message.collective.starts_with(collective); });
  return messages;
}

std::size_t bytes_in(const std::vector<Message>& messages) {
  std::size_t bytes = 0;
  for (const Message& message : messages) bytes += message.bytes;
  return bytes;
}

constexpr std::int64_t kWidth = 1400;
constexpr std::size_t kLayerBytes = kWidth * kWidth * sizeof(float);

/// Each of its four wide layers nearly fills a bucket of 8 MiB, and three of them a message of 25.
torch::nn::Sequential make_wide(std::uint64_t seed = 1) {
  torch::manual_seed(seed);
  torch::nn::Sequential model(torch::nn::Linear(6, kWidth));
  for (int layer = 0; layer < 4; ++layer) model->push_back(torch::nn::Linear(kWidth, kWidth));
  model->push_back(torch::nn::Linear(kWidth, 3));
  return model;
}

TEST(DeviceBackends, ConnectInLaunch) {
  take_messages();
  const auto fabric = launch_job();
  EXPECT_THAT(take_messages(), ::testing::ElementsAre(::testing::FieldsAre("all_reduce sum", 4)));
}

TEST(DeviceBackends, NameTheInterfaceAndTheRanksThatDidNotConnectInTime) {
  const auto fabric = launch_job();
  Options options = job_options();
  options.timeout = 2s;
  options.network_interface = "lo";
  const host_device::FaultScope hanging({.connection_hangs = fabric.global_rank() == 1 ? 4s : 0s});
  EXPECT_TRUE(throws<CommunicationError>([&] { std::ignore = launch(options); },
                                         {"NCCL on interface lo", "ranks 0, 1 did not connect within 2 s"}));
}

TEST(DeviceBackends, WarnOfATransferThatTheDeviceDoesNotFinish) {
  Options options = job_options();
  options.watchdog = 1s;
  const auto fabric = launch(options);
  ::testing::internal::CaptureStderr();
  if (fabric.global_rank() == 1) host_device::stall(3s);
  EXPECT_EQ(fabric.all_reduce(torch::ones({1}, fabric.device()), Reduce::kSum).item<float>(), fabric.world_size());
  const std::string said = ::testing::internal::GetCapturedStderr();
  EXPECT_TRUE(
      contains(fabric.broadcast(said), {"Still waiting for the device of rank 0", "after 1 s", "all_reduce (sum)"}));
  EXPECT_TRUE(fabric.local_rank() == 0 || said.empty()) << said;
  std::ignore = launch_job();  // the limit is the process's
}

TEST(DeviceBackends, SumGradientsInLargeMessages) {
  auto fabric = launch_job();
  auto model = fabric.setup(make_wide());
  auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 0.5));
  auto plain = make_wide();
  torch::optim::SGD plain_optimizer(plain->parameters(), 0.5);
  // A pass that fails on one rank must leave the ranks in step.
  const torch::Tensor failing = loss_of(model, own_rows(fabric, joined_batch(fabric, 0)));
  if (fabric.global_rank() == 1) failing.register_hook([](const torch::Tensor&) { throw std::runtime_error("no"); });
  EXPECT_ANY_THROW(fabric.backward(failing));
  fabric.barrier();

  for (int step = 0; step < 2; ++step) {
    optimizer.zero_grad();
    const torch::Tensor loss = loss_of(model, own_rows(fabric, joined_batch(fabric, step)));
    take_messages();
    fabric.backward(loss);
    std::vector<Message> sent = take_messages();
    std::erase_if(
        sent, [](const Message& message) { return message.collective == "all_gather" || message.bytes < kLayerBytes; });
    ASSERT_THAT(sent, ::testing::SizeIs(2));
    EXPECT_LE(sent[0].bytes, kBucketBytes) << "the first leaves early";
    EXPECT_THAT(sent[1].collective, ::testing::EndsWith(" sum"));
    EXPECT_GE(sent[1].bytes, 3 * kLayerBytes);
    EXPECT_LE(sent[1].bytes, kDeviceMessageBytes);
    optimizer.step();
    EXPECT_LE(only("all_gather", take_messages()).size(), 2);
    plain_optimizer.zero_grad();
    loss_of(plain, joined_batch(fabric, step)).backward();
    plain_optimizer.step();
  }
  EXPECT_TRUE(all_near(weights_of(fabric, model), plain->parameters()));
}

HEDDLE_NEEDS(DeviceBackends.KeepTheShardsOfTheCpu, kShardedState);
TEST(DeviceBackends, KeepTheShardsOfTheCpu) {
  struct Recording : torch::optim::SGD {
    using SGD::SGD;
    torch::Tensor step(LossClosure /*closure*/ = nullptr) override {
      for (const torch::Tensor& piece : param_groups()[0].params()) sizes.push_back(piece.numel());
      return {};
    }
    std::vector<std::int64_t> sizes;
  };
  const auto pieces_on = [](Accelerator accelerator) {
    Options options = job_options();
    options.accelerator = accelerator;
    auto fabric = launch(options);
    auto model = fabric.setup(make_wide());
    auto optimizer = fabric.setup(Recording(model->parameters(), 0.1), {.elementwise = true});
    fabric.backward(loss_of(model, own_rows(fabric, joined_batch(fabric, 0))));
    optimizer.step();
    return optimizer.sizes;
  };
  const auto expected = pieces_on("cpu");
  EXPECT_THAT(expected, ::testing::SizeIs(12));
  EXPECT_EQ(pieces_on(job_options().accelerator), expected);
}

TEST(DeviceBackends, CarryInitialWeightsInAFewMessages) {
  auto fabric = launch_job();
  take_messages();
  auto model = fabric.setup(make_wide(1 + fabric.global_rank()));
  const auto sent = only("broadcast", take_messages());
  EXPECT_THAT(sent, ::testing::SizeIs(2));
  EXPECT_GE(bytes_in(sent), 4 * kLayerBytes);
  EXPECT_TRUE(all_near(weights_of(fabric, model), make_wide(1)->parameters(), 0));
}

HEDDLE_NEEDS(DeviceBackends.CarrySavedAndCopiedWeightsInAFewMessages, kShardedParameters);
TEST(DeviceBackends, CarrySavedAndCopiedWeightsInAFewMessages) {
  auto fabric = launch_job();
  const auto model = fabric.setup([] { return make_wide(); });
  const ScratchFolder folder;
  const std::string file = fabric.broadcast((folder.path() / "weights.safetensors").string());
  const auto copied = make_wide(2);
  const auto loaded = make_wide(3);
  take_messages();
  fabric.copy_weights(model, copied);
  fabric.save_weights(file, model);
  const auto sent = only("all_reduce sum", take_messages());
  EXPECT_THAT(sent, ::testing::SizeIs(4));
  EXPECT_GE(bytes_in(sent), 8 * kLayerBytes);
  std::ignore = fabric.load_weights(file, loaded);
  EXPECT_TRUE(all_near(copied->parameters(), make_wide()->parameters(), 0));
  EXPECT_TRUE(all_near(loaded->parameters(), make_wide()->parameters(), 0));
}

TEST(DeviceBackends, StartNoContextOnAnotherRanksDevice) {
  struct Counting : Logger {
    void log_metrics(const std::map<std::string, double>& /*metrics*/, std::int64_t /*step*/) override { ++rows; }
    std::atomic<int> rows = 0;
  };
  const ScratchFolder folder;
  const std::int64_t before = host_device::context_uses(0);
  {
    Options options = job_options();
    options.devices = "2,3";
    auto fabric = launch(options);
    const auto logger = std::make_shared<Counting>();
    fabric.add_logger(logger);
    auto model = fabric.setup(make_mlp(), kSmallBuckets);
    const auto loader = fabric.setup_dataloader(torch::data::datasets::TensorDataset(torch::ones({8, 6})),
                                                torch::data::DataLoaderOptions(1).workers(2));
    for (const auto& batch : *loader) {
      const torch::Tensor loss = model(batch.front().data).sum();
      fabric.backward(loss);
      fabric.log("loss", loss);
    }
    // So that the log's own thread delivers them, and not the save.
    while (fabric.is_global_zero() && logger->rows < 4) std::this_thread::sleep_for(10ms);
    fabric.save(fabric.broadcast((folder.path() / "saved").string()), {{"model", model}}, {.background = true});
  }
  EXPECT_EQ(host_device::context_uses(0) - before, 0);
  launch_job().barrier();  // rank 0's folder must outlast every rank's save
}

HEDDLE_NEEDS(DeviceBackends.SayOnceThatCudnnRepacksAnRnn, kShardedState);
TEST(DeviceBackends, SayOnceThatCudnnRepacksAnRnn) {
  auto fabric = launch_job();
  auto model = fabric.setup(torch::nn::Sequential(
      torch::nn::Linear(6, 3), torch::nn::Functional([](torch::Tensor input) {
        TORCH_WARN("RNN module weights are not part of single contiguous chunk of memory. This means...");
        if (input.size(0) == 1) {
          TORCH_WARN("another warning");
        }
        return input;
      })));
  const auto run = [&](int rows) { fabric.backward(model(torch::ones({rows, 6}, fabric.device())).sum()); };
  EXPECT_TRUE(is_one_notice(notices_of(fabric, [&] { run(2), run(2); }), {"cuDNN copies an RNN's weights"}));
  ::testing::internal::CaptureStderr();
  run(1);
  EXPECT_TRUE(is_one_notice(::testing::internal::GetCapturedStderr(), {"another warning"}));
}

}  // namespace
}  // namespace heddle::testing::device_backends
