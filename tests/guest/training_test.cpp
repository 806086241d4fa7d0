// Training with ranks as threads.

#include <ATen/autocast_mode.h>

#include <atomic>
#include <fstream>
#include <future>
#include <mutex>
#include <sstream>
#include <thread>

#include "base/text.h"
#include "guest/thread_ranks.h"
#include "support/scoped_variables.h"
#include "support/scratch_folder.h"

namespace heddle::testing::guest_training {
namespace {

constexpr std::array kStrategies = {"ddp", "zero1", "zero2", "fsdp", "zero2_offload", "fsdp_cpu_offload"};

TEST(GuestTraining, EveryStrategyTakesThePlainLoopsSteps) {
  for (const char* strategy : kStrategies) {
    for (const int ranks : {1, 3})
      launch(thread_ranks(ranks, strategy),
             [&](Fabric& fabric) { EXPECT_TRUE(trains_as_a_plain_loop(fabric)) << strategy; });
  }
}

TEST(GuestTraining, ACompiledStepDoesToo) {
  for (const char* strategy : {"ddp", "zero1", "zero2"}) {
    launch(thread_ranks(2, strategy),
           [&](Fabric& fabric) { EXPECT_TRUE(trains_as_a_plain_loop(fabric, /*compiles=*/true)) << strategy; });
  }
}

TEST(GuestTraining, HybridShardingAndGlooDoToo) {
  Options hybrid = thread_ranks(4, "fsdp");
  hybrid.shard_size = 2;
  launch(hybrid, expect_training);
  const ScopedVariables over_gloo("HEDDLE_BACKEND=gloo");
  launch(thread_ranks(2), expect_training);
}

torch::nn::Sequential divided_mlp() {
  return torch::nn::Sequential(nn::ColumnParallelLinear(6, 8), torch::nn::Tanh(), nn::RowParallelLinear(8, 3));
}

TEST(GuestTraining, TensorParallelRanksTakeThePlainLayersStep) {
  Options options = thread_ranks(4);
  options.tensor_parallel = 2;
  launch(options, [](Fabric& fabric) {
    const auto model = fabric.setup(divided_mlp());
    auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 0.1));
    torch::nn::Sequential plain = divided_mlp();
    fabric.copy_weights(model, plain);
    const Batch joined = joined_batch(fabric, 0);
    fabric.backward(loss_of(model, own_rows(fabric, joined)));
    optimizer.step();
    loss_of(plain, joined).backward();
    torch::optim::SGD(plain->parameters(), 0.1).step();
    const torch::nn::Sequential trained = divided_mlp();
    fabric.copy_weights(model, trained);
    EXPECT_TRUE(all_near(trained->parameters(), plain->parameters()));
    const torch::Tensor draws = fabric.all_gather(torch::rand({1}, fabric.device())).cpu();
    EXPECT_TRUE(draws[0].equal(draws[1])) << "a tensor group shares its dropout masks";
  });
}

TEST(GuestTraining, ReturnsRankZerosResultAndAModelThatOutlivesTheJob) {
  EXPECT_EQ(*launch(thread_ranks(3),
                    [](Fabric& fabric) {
                      return std::make_unique<int>(fabric.all_reduce(fabric.global_rank() + 1, Reduce::kSum) +
                                                   (10 * fabric.global_rank()));
                    }),
            6);

  const torch::nn::Sequential hosts = make_mlp();
  const auto [fabric, model] = launch(thread_ranks(2), [&](Fabric& own) {
    const auto trained = own.setup(make_mlp());
    own.copy_weights(hosts, trained);
    return std::pair(own, trained);
  });
  const torch::Tensor input = torch::ones({2, 6});
  EXPECT_TRUE(near(model(fabric.to_device(input)), hosts.ptr()->forward(input)));
  EXPECT_TRUE(throws<CommunicationError>([&] { fabric.barrier(); }, {"rank 1 has returned from the function"}));
}

TEST(GuestTraining, LogsAndSavesAreOnDiskWhenLaunchReturns) {
  const ScratchFolder folder;
  std::optional<Fabric> kept;
  launch(thread_ranks(2), [&](Fabric& fabric) {
    if (fabric.is_global_zero()) kept = fabric;  // so that no destructor does the work
    fabric.add_logger(csv_logger(folder.path() / "logs"));
    torch::Tensor values = torch::arange(1 << 20);
    fabric.save(folder.path() / "saved", {{"values", values}}, {.background = true});
    fabric.log("rank", fabric.global_rank() + 40, 7);
  });
  EXPECT_TRUE(std::filesystem::exists(folder.path() / "saved/manifest.json"));
  std::string logged;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder.path() / "logs")) {
    if (entry.path().extension() == ".csv") logged += concat(std::ifstream(entry.path()).rdbuf());
  }
  EXPECT_EQ(logged, "rank,step\n40,7\n");
}

TEST(GuestTraining, ARunningMeanGoesOnExactlyOnAnyNumberOfRanks) {
  const ScratchFolder folder;
  int count = 0;  // the means are of the numbers below it
  for (const auto& [ranks, tensor_parallel] : {std::pair(1, 1), {2, 1}, {3, 1}, {4, 2}, {4, 1}, {1, 1}}) {
    Options options = thread_ranks(ranks);
    options.tensor_parallel = tensor_parallel;
    const int end = count + 7;
    launch(options, [&](Fabric& fabric) {
      RunningMean mean(fabric);
      std::vector<RunningMean> packed(2100, mean);  // more numbers than a manifest lists
      const State state = {{"mean", mean}, {"packed", packed}};
      if (count > 0) fabric.load(folder.path() / std::to_string(count), state);
      for (int number = count + fabric.data_rank(); number < end; number += fabric.data_size()) {
        mean.add(number);
        packed.back().add(number);
      }
      EXPECT_EQ(mean.value(), (end - 1) / 2.0);
      EXPECT_EQ(packed.back().value(), (end - 1) / 2.0);
      fabric.save(folder.path() / std::to_string(end), state);
    });
    count = end;
  }
}

TEST(GuestTraining, TorchSaveOfAnOptimizerOnEveryRankGetsOneWarning) {
  for (const bool on_every_rank : {false, true}) {
    ::testing::internal::CaptureStderr();
    launch(thread_ranks(3), [&](Fabric& fabric) {
      const auto model = fabric.setup(torch::nn::Linear(2, 2));
      const auto optimizer = fabric.setup(torch::optim::Adam(model->parameters()));
      for (int time = 0; time < 2 && (on_every_rank || fabric.is_global_zero()); ++time) {
        std::stringstream file;
        torch::save(optimizer, file);
      }
    });
    const std::string notices = ::testing::internal::GetCapturedStderr();
    EXPECT_EQ(notices.find("can damage") != std::string::npos, on_every_rank) << notices;
    EXPECT_EQ(notices.find("can damage"), notices.rfind("can damage")) << notices;
  }
}

HEDDLE_NEEDS(GuestTraining.TwoJobsRunAtOnce, kCpu);
TEST(GuestTraining, TwoJobsRunAtOnce) {
  std::atomic<int> arrived = 0;
  const auto train = [&](Fabric& fabric) {
    for (++arrived; arrived < 5;) std::this_thread::yield();
    for (int repeat = 0; repeat < 3; ++repeat) expect_training(fabric);
  };
  auto other = std::async(std::launch::async, [&] { launch(thread_ranks(3, "fsdp"), train); });
  launch(thread_ranks(2), train);
  other.get();
}

TEST(GuestTraining, ARequestFromTheHostStopsAllRanksAtOneStepAndNoLaterJob) {
  std::promise<Fabric> started;
  auto job = std::async(std::launch::async, [&] {
    return launch(thread_ranks(3), [&](Fabric& fabric) {
      int step = 0;
      while (!fabric.should_stop()) {
        if (++step == 5 && fabric.global_rank() == 2) started.set_value(fabric);
      }
      return std::pair(fabric.all_reduce(step, Reduce::kMin), fabric.all_reduce(step, Reduce::kMax));
    });
  });
  started.get_future().get().request_stop();
  const auto [first, last] = job.get();
  EXPECT_GE(first, 5);
  EXPECT_EQ(first, last);
  EXPECT_FALSE(launch(thread_ranks(2), [](Fabric& fabric) { return fabric.should_stop(); }));
}

/// The manual's way: rank 0 hands the host a new plain copy, which nothing writes to afterwards.
void expect_serving_while_training(const Options& options) {
  constexpr int kSteps = 12;
  const torch::Tensor request = torch::ones({1, 6});
  std::mutex mutex;
  std::pair<int, torch::nn::Sequential> newest = {-1, nullptr};
  std::atomic<int> last_served = -1;
  std::vector<torch::Tensor> expected(kSteps);
  auto job = std::async(std::launch::async, [&] {
    launch(options, [&](Fabric& fabric) {
      const auto model = fabric.setup(divided_mlp(), kSmallBuckets);
      auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 0.1));
      torch::nn::Sequential plain = divided_mlp();
      fabric.copy_weights(model, plain);
      torch::optim::SGD plain_optimizer(plain->parameters(), 0.1);
      for (int step = 0; step < kSteps; ++step) {
        const Batch joined = joined_batch(fabric, step);
        optimizer.zero_grad();
        fabric.backward(loss_of(model, own_rows(fabric, joined)));
        optimizer.step();
        const torch::nn::Sequential copy = divided_mlp();
        fabric.copy_weights(model, copy);
        if (!fabric.is_global_zero()) continue;
        plain_optimizer.zero_grad();
        loss_of(plain, joined).backward();
        plain_optimizer.step();
        expected[step] = plain->forward(request).detach();
        while (last_served < step - 1) std::this_thread::yield();  // so that every version is checked
        const std::scoped_lock lock(mutex);
        newest = {step, copy};
      }
    });
  });
  const torch::NoGradGuard no_grad;
  for (bool has_ended = false; !has_ended;) {
    has_ended = job.wait_for(std::chrono::microseconds(50)) == std::future_status::ready;
    std::unique_lock lock(mutex);
    auto [version, copy] = newest;
    lock.unlock();
    if (version < 0) continue;
    EXPECT_TRUE(near(copy->forward(request), expected[version])) << options.strategy << ", step " << version;
    last_served = version;
  }
  job.get();
  EXPECT_EQ(last_served, kSteps - 1);
}

TEST(GuestTraining, TheHostServesEveryVersionWhileTrainingGoesOn) {
  for (const char* strategy : kStrategies) expect_serving_while_training(thread_ranks(2, strategy));
  Options divided = thread_ranks(2);
  divided.tensor_parallel = 2;
  expect_serving_while_training(divided);
}

struct RepeatedImpl : torch::nn::Module {
  torch::Tensor forward(torch::Tensor x, const std::function<void()>& between) {
    for (int use = 0; use < 8; ++use, between()) x = torch::linear(x, weight).tanh();
    return x;
  }
  torch::Tensor weight = register_parameter("weight", torch::randn({16, 16}) / 4);
};

HEDDLE_NEEDS(GuestTraining.AutocastCastsAWeightOnceWhateverOtherThreadsDo, kCpu);
TEST(GuestTraining, AutocastCastsAWeightOnceWhateverOtherThreadsDo) {
  Options options = thread_ranks(1);
  options.precision = "bf16-mixed";
  launch(options, [](Fabric& fabric) {
    const auto model = fabric.setup(std::make_shared<RepeatedImpl>());
    const torch::Tensor input = torch::randn({4, 16});
    const torch::Tensor weight = model.unwrap()->weight.detach().clone().requires_grad_();
    const torch::Tensor cast = weight.to(torch::kBFloat16);
    torch::Tensor x = input.to(torch::kBFloat16);
    for (int use = 0; use < 8; ++use) x = torch::linear(x, cast).tanh();
    x.to(torch::kFloat).sum().backward();

    const std::function<void()> end_another_pass = [] { std::thread(at::autocast::clear_cache).join(); };
    fabric.backward(model(input, end_another_pass).sum());
    EXPECT_TRUE(near(model.unwrap()->weight.grad(), weight.grad(), 0));
  });
}

TEST(GuestTraining, EachRankCountsItsOwnFlops) {
  launch(thread_ranks(2), [](Fabric& fabric) {
    const torch::Tensor matrix = torch::ones({4, 4});
    const double flops = count_flops([&] {
      fabric.barrier();
      std::ignore = matrix.mm(matrix);
      fabric.barrier();
    });
    EXPECT_EQ(flops, 2 * 4 * 4 * 4);
  });
}

}  // namespace
}  // namespace heddle::testing::guest_training
