// What a rank has for itself, and what the host keeps.

#include <algorithm>
#include <filesystem>
#include <future>
#include <thread>

#include "compat/generators.h"
#include "cpu/tunings.h"
#include "guest/thread_ranks.h"
#include "os/platform.h"
#include "support/host_device.h"

namespace heddle::testing::guest_host_state {
namespace {

/// From operators that take a generator, and from those that only call one which does.
torch::Tensor draws_of_every_kind() {
  const torch::Tensor ones = torch::ones({8});
  return torch::cat({torch::randn({8}), torch::rand_like(ones), torch::randperm(8), torch::randint(99, {8}),
                     torch::dropout(ones, 0.5, true), ones.multinomial(3), at::normal(ones, 1.0), at::poisson(ones)});
}

TEST(GuestRandom, RankZeroDrawsWhatASeededProcessWouldAndTheHostsStreamGoesOn) {
  torch::manual_seed(7);
  const torch::Tensor first = draws_of_every_kind();
  const torch::Tensor second = draws_of_every_kind();

  torch::manual_seed(7);
  launch(thread_ranks(3), [&](Fabric& fabric) {
    fabric.seed(7);
    EXPECT_EQ(draws_of_every_kind().equal(first), fabric.is_global_zero());
    EXPECT_EQ(draws_of_every_kind().equal(second), fabric.is_global_zero());
    fabric.seed(8);
  });
  EXPECT_TRUE(draws_of_every_kind().equal(first));
}

TEST(GuestRandom, ManualSeedDoesNotReachARankAndUnseededRanksDiffer) {
  launch(thread_ranks(2), [](Fabric& fabric) {
    const torch::Tensor unseeded = fabric.all_gather(torch::rand({4}));
    EXPECT_FALSE(unseeded[0].equal(unseeded[1]));
    fabric.seed(3);
    torch::manual_seed(4);
    EXPECT_EQ(torch::rand({4}).equal(torch::rand({4}, make_cpu_generator(3))), fabric.is_global_zero());
  });
}

TEST(GuestRandom, AThreadThatTheRankHandsItsFabricSeedsTheRank) {
  torch::manual_seed(1);
  launch(thread_ranks(1), [](Fabric& fabric) {
    std::thread([&] { fabric.seed(3); }).join();
    EXPECT_TRUE(torch::rand({4}).equal(torch::rand({4}, make_cpu_generator(3))));
  });
  EXPECT_TRUE(torch::rand({4}).equal(torch::rand({4}, make_cpu_generator(1))));
}

TEST(GuestRandom, CompiledAndRecomputedCallsDrawFromTheRanksStream) {
  torch::manual_seed(1);
  launch(thread_ranks(2), [](Fabric& fabric) {
    const auto noisy = [](const torch::Tensor& x) {
      return torch::dropout(x * torch::randn_like(x), 0.5, true).square();
    };
    const torch::Tensor input = torch::ones({64}, fabric.device());
    const auto compiled = fabric.compile(noisy, {.strict = true});
    fabric.seed(5);
    std::vector<torch::Tensor> expected(6);
    std::ranges::generate(expected, [&] { return noisy(input); });
    fabric.seed(5);
    for (const torch::Tensor& each : expected) EXPECT_TRUE(near(compiled(input), each));

    fabric.seed(5);
    const torch::Tensor leaf = input.clone().requires_grad_();
    recompute(noisy, leaf).sum().backward();
    EXPECT_TRUE(near(leaf.grad(), 2 * expected[0]));
    EXPECT_TRUE(near(noisy(input), expected[1]));
  });
  const torch::Device device = launch(thread_ranks(1), [](Fabric& fabric) { return fabric.device(); });
  EXPECT_TRUE(near(torch::rand({4}, device), torch::rand({4}, make_cpu_generator(1)), 0)) << "the host's stream";
}

int threads_of_a_new_thread() { return std::async(std::launch::async, torch::get_num_threads).get(); }

struct ThreadCounts : torch::data::datasets::Dataset<ThreadCounts, int> {
  int get(std::size_t /*index*/) override { return torch::get_num_threads(); }
  [[nodiscard]] std::optional<std::size_t> size() const override { return 2; }
};

TEST(GuestThreads, RanksAndTheirWorkersDivideTheCpusAndTheHostKeepsThem) {
  const int hosts = torch::get_num_threads();
  const int alone = threads_of_a_new_thread();
  const int cpus = static_cast<int>(platform::allowed_cpus().size());
  const int share = std::max(1, std::min({alone, cpus, platform::cpu_quota().value_or(cpus)}) / 2);
  launch(thread_ranks(2), [&](Fabric& fabric) {
    std::ignore = torch::ones({256, 256}).mm(torch::ones({256, 256})).sum();
    EXPECT_EQ(torch::get_num_threads(), share);
    for (const auto& batch : fabric.setup_dataloader(ThreadCounts(), torch::data::DataLoaderOptions(1).workers(1)))
      EXPECT_EQ(batch.at(0), share);
    EXPECT_EQ(threads_of_a_new_thread(), alone);
  });
  EXPECT_EQ(torch::get_num_threads(), hosts);
  Options untuned = thread_ranks(2);
  untuned.tune = false;
  EXPECT_EQ(launch(untuned, [](Fabric&) { return torch::get_num_threads(); }), alone);
}

#ifdef __linux__
HEDDLE_NEEDS(GuestThreads.ARanksTeamOfCpuThreadsEndsWithIt, kCpu);
TEST(GuestThreads, ARanksTeamOfCpuThreadsEndsWithIt) {
  const auto count = [] { return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}); };
  const auto work = [](Fabric&) { torch::ones({1 << 20}).sin_(); };
  launch(thread_ranks(1), work);
  const auto before = count();
  for (int time = 0; time < 20; ++time) launch(thread_ranks(1), work);
  for (int wait = 0; wait < 500 && count() > before; ++wait) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  EXPECT_LE(count(), before);
}
#endif

TEST(GuestSettings, GoBackWhenTheLastJobEnds) {
  const at::Context& context = at::globalContext();
  const auto settings = [&] {
    return std::tuple(context.allowTF32CuBLAS(), context.allowTF32CuDNN(), context.benchmarkCuDNN(),
                      is_in_use(Tuning::kAdam));
  };
  const auto before = settings();
  ASSERT_EQ(before, std::tuple(false, true, false, false));
  Options options = thread_ranks(1);
  options.tf32 = options.cudnn_benchmark = true;
  launch(options, [&](Fabric&) {
    launch(options, [](Fabric&) {});
    EXPECT_EQ(settings(), std::tuple(true, true, true, true));
  });
  EXPECT_EQ(settings(), before);
}

TEST(GuestSettings, ThatConflictWithARunningJobAreRefused) {
  const auto nothing = [](Fabric&) {};
  launch(thread_ranks(1), [&](Fabric&) {
    Options options = thread_ranks(1);
    options.tf32 = true;
    EXPECT_TRUE(throws<UsageError>([&] { launch(options, nothing); }, {"tf32 = false where this one has true"}));
    EXPECT_TRUE(throws<UsageError>([&] { std::ignore = launch(options); }, {"tf32 = false"}));
    options.tf32 = std::nullopt;
    launch(options, nothing);
    options.tune = false;
    EXPECT_TRUE(throws<UsageError>([&] { launch(options, nothing); }, {"its tune option"}));
  });
}

HEDDLE_NEEDS(GuestDevices, kTestDevice);

TEST(GuestDevices, EachRankHasItsOwnAndUsesItsBackend) {
  Options options = thread_ranks(2);
  options.devices = "3,1";
  host_device::take_messages();
  const std::int64_t uses_of_the_first = host_device::context_uses(0);
  launch(options, [](Fabric& fabric) {
    EXPECT_EQ(fabric.device().index(), fabric.is_global_zero() ? 3 : 1);
    expect_training(fabric);
  });
  EXPECT_FALSE(host_device::take_messages().empty());
  EXPECT_EQ(host_device::context_uses(0), uses_of_the_first);
}

TEST(GuestDevices, TwoJobsRunAtOnceOnlyOnDifferentOnes) {
  Options others = thread_ranks(2);
  launch(thread_ranks(2), [&](Fabric& fabric) {
    if (fabric.is_global_zero()) {
      others.devices = "1,2";
      EXPECT_TRUE(throws<UsageError>([&] { launch(others, expect_training); }, {"is using hostdev:1"}));
      others.devices = "2,3";
      launch(others, expect_training);
    }
    expect_training(fabric);
  });
}

TEST(GuestDevices, AreNotSharedAmongThreads) {
  Options options = thread_ranks(1);
  options.ranks_per_device = 2;
  EXPECT_TRUE(throws<UsageError>([&] { launch(options, expect_training); }, {"need a hostdev device each"}));
}

}  // namespace
}  // namespace heddle::testing::guest_host_state
