// Jobs of threads that fail, and the host that lives on.

#include <atomic>
#include <fstream>
#include <stdexcept>
#include <thread>

#include "base/text.h"
#include "guest/thread_ranks.h"
#include "os/descriptor.h"
#include "support/scoped_variables.h"
#include "support/scratch_folder.h"

namespace heddle::testing::guest_failures {
namespace {

struct SensorFault : std::runtime_error {
  SensorFault() : runtime_error("the sensor is unplugged") {}
};

template <class Exception>
::testing::AssertionResult launch_throws(const Options& options, const std::function<void(Fabric&)>& function,
                                         std::initializer_list<std::string> parts) {
  return throws<Exception>([&] { launch(options, function); }, parts);
}

TEST(GuestFailure, LaunchRethrowsTheCauseAndTheOtherRanksAreToldOfIt) {
  std::atomic<int> told = 0;
  const auto function = [&](Fabric& fabric) {
    if (fabric.global_rank() == 1) throw SensorFault();
    told += throws<CommunicationError>([&] { fabric.barrier(); }, {"rank 1 threw: the sensor is unplugged"}) ? 1 : 0;
  };
  EXPECT_TRUE(launch_throws<SensorFault>(thread_ranks(3), function, {"unplugged"}));
  EXPECT_EQ(told, 2);
  EXPECT_TRUE(launch_throws<SensorFault>(thread_ranks(1), [](Fabric&) { throw SensorFault(); }, {"unplugged"}));
}

TEST(GuestFailure, TheCauseWinsOverErrorsThatItsOwnCallGaveTheOthers) {
  const auto function = [](Fabric& fabric) {
    try {
      fabric.rank_zero_first([] { throw SensorFault(); });
    } catch (const SensorFault&) {
      EXPECT_THROW(fabric.barrier(), CommunicationError);  // by now the other rank has failed the job
      throw;
    }
  };
  EXPECT_TRUE(launch_throws<SensorFault>(thread_ranks(2), function, {"unplugged"}));
}

// On the test device the other ranks' kernels then wait for this one, as NCCL's would.
TEST(GuestFailure, AThrowInBackwardLeavesTheDevicesFitForTheNextJob) {
  for (const char* strategy : {"ddp", "zero2", "fsdp"}) {
    const auto function = [](Fabric& fabric) {
      const auto model = fabric.setup(make_mlp(), kSmallBuckets);
      auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 0.1));
      for (int step = 0;; ++step) {
        const torch::Tensor loss = loss_of(model, own_rows(fabric, joined_batch(fabric, step)));
        if (step == 4 && fabric.global_rank() == 1)
          loss.register_hook([](const torch::Tensor&) { throw SensorFault(); });
        optimizer.zero_grad();
        fabric.backward(loss);
        optimizer.step();
        std::ignore = loss.item<float>();
      }
    };
    EXPECT_TRUE(launch_throws<SensorFault>(thread_ranks(3, strategy), function, {"unplugged"})) << strategy;
    launch(thread_ranks(3, strategy), expect_training);
  }
}

TEST(GuestFailure, RanksThatDisagreeOrLeaveAreNamed) {
  const auto disagree = [](Fabric& fabric) {
    std::ignore = fabric.all_reduce(torch::ones({2 + fabric.global_rank()}), Reduce::kSum);
  };
  EXPECT_TRUE(launch_throws<CommunicationError>(thread_ranks(2), disagree,
                                                {"The ranks made different calls", "rank 0: ", "rank 1: "}));
  const auto leave = [](Fabric& fabric) {
    if (fabric.global_rank() != 2) fabric.barrier();
  };
  EXPECT_TRUE(launch_throws<CommunicationError>(thread_ranks(3), leave, {"rank 2 has returned from the function"}));
}

HEDDLE_NEEDS(GuestFailure.RanksThatWaitInDifferentGroupsFailTheJobEvenIfTheyCatchTheError, kCpu);
TEST(GuestFailure, RanksThatWaitInDifferentGroupsFailTheJobEvenIfTheyCatchTheError) {
  Options options = thread_ranks(2);
  options.tensor_parallel = 2;
  const auto function = [](Fabric& fabric) {
    const auto layer = fabric.setup(nn::RowParallelLinear(4, 2));
    EXPECT_THROW(fabric.is_global_zero() ? fabric.barrier() : void(layer(torch::ones({1, 4}))), CommunicationError);
  };
  EXPECT_TRUE(launch_throws<CommunicationError>(options, function, {"wait for each other", "barrier"}));
}

HEDDLE_NEEDS(GuestFailure.ARankThatIsBusyElsewhereIsNamedAndWaitedFor, kCpu);
TEST(GuestFailure, ARankThatIsBusyElsewhereIsNamedAndWaitedFor) {
  Options options = thread_ranks(2);
  options.watchdog = std::chrono::seconds(1);
  const ScratchFolder folder;
  const std::filesystem::path errors = folder.path() / "stderr";
  const Descriptor usual(dup(STDERR_FILENO));
  dup2(Descriptor(open(errors.c_str(), O_WRONLY | O_CREAT, 0600)).get(), STDERR_FILENO);
  const auto function = [&](Fabric& fabric) {
    if (fabric.is_global_zero()) throw SensorFault();
    while (std::filesystem::is_empty(errors)) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  };
  const auto outcome = launch_throws<SensorFault>(options, function, {"unplugged"});
  dup2(usual.get(), STDERR_FILENO);
  EXPECT_TRUE(outcome);
  EXPECT_TRUE(contains(concat(std::ifstream(errors).rdbuf()), {"Still waiting for rank 1", "unplugged"}));
}

TEST(GuestFailure, ErrorsInTheBackgroundComeOutOfLaunch) {
  struct Failing : Logger {
    void log_metrics(const std::map<std::string, double>& /*metrics*/, std::int64_t /*step*/) override {
      throw SensorFault();
    }
  };
  const auto log = [](Fabric& fabric) {
    fabric.add_logger(std::make_shared<Failing>());
    fabric.log("loss", 1);
  };
  EXPECT_TRUE(launch_throws<SensorFault>(thread_ranks(2), log, {"unplugged"}));
  const auto save = [](Fabric& fabric) { fabric.save("/dev/null/checkpoint", {}, {.background = true}); };
  EXPECT_TRUE(launch_throws<CheckpointError>(thread_ranks(2), save, {"A save in the background failed"}));
  const auto wait = [&](Fabric& fabric) {
    save(fabric);
    EXPECT_THROW(fabric.finish_saving(), CheckpointError) << "each rank gets its own";
  };
  launch(thread_ranks(2), wait);
}

TEST(GuestFailure, ASaveUnderWaySurvivesAThrow) {
  const ScratchFolder folder;
  const auto function = [&](Fabric& fabric) {
    torch::Tensor values = torch::arange(1 << 22);
    fabric.save(folder.path() / "saved", {{"values", values}}, {.background = true});
    if (fabric.global_rank() == 1) throw SensorFault();
  };
  EXPECT_TRUE(launch_throws<SensorFault>(thread_ranks(2), function, {"unplugged"}));
  launch(thread_ranks(1), [&](Fabric& fabric) {
    torch::Tensor values = torch::zeros({1 << 22}, torch::kLong);
    fabric.load(folder.path() / "saved", {{"values", values}});
    EXPECT_TRUE(values.equal(torch::arange(1 << 22)));
  });
}

TEST(GuestFailure, AShardFromAnEarlierJobIsRefused) {
  const ScratchFolder folder;
  const auto shard = launch(thread_ranks(2, "fsdp"), [](Fabric& fabric) { return fabric.setup(make_mlp()); });
  for (const Options& options : {thread_ranks(1), thread_ranks(2, "fsdp")}) {
    for (const std::function<void(Fabric&)>& use : std::initializer_list<std::function<void(Fabric&)>>{
             [&](Fabric& fabric) { fabric.copy_weights(shard, fabric.setup(make_mlp())); },
             [&](Fabric& fabric) { fabric.save_weights(folder.path() / "weights.pt", shard); },
             [&](Fabric& fabric) { fabric.save(folder.path() / "saved", {{"model", shard}}); }}) {
      EXPECT_TRUE(launch_throws<UsageError>(options, use, {"another job", "copy_weights"}));
    }
  }
}

TEST(GuestFailure, ALastLossThatIsNotFiniteComesOutOfLaunch) {
  const auto function = [](Fabric& fabric) {
    const auto model = fabric.setup(make_mlp());
    fabric.backward(model(torch::ones({1, 6}, fabric.device())).sum() * NAN);
  };
  EXPECT_TRUE(launch_throws<Error>(thread_ranks(2), function, {"loss"}));
}

TEST(GuestFailure, AWorkerThatOutstaysItsTimeoutIsWaitedFor) {
  struct Slow : torch::data::Dataset<Slow, torch::Tensor> {
    explicit Slow(std::atomic<int>& count) : busy(&count) {}
    torch::Tensor get(std::size_t /*index*/) override {
      ++*busy;
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
      --*busy;
      return torch::ones({1});
    }
    [[nodiscard]] std::optional<std::size_t> size() const override { return 1; }
    std::atomic<int>* busy;
  };
  std::atomic<int> busy = 0;
  const auto function = [&](Fabric& fabric) {
    const auto options = torch::data::DataLoaderOptions(1).workers(1).timeout(std::chrono::milliseconds(50));
    std::ignore = fabric.setup_dataloader(Slow(busy), options).begin();
  };
  EXPECT_TRUE(launch_throws<Error>(thread_ranks(1), function, {"timeout"}));
  EXPECT_EQ(busy, 0);
}

HEDDLE_NEEDS(GuestFailure.TwoJobsDoNotShareALog, kCpu);
TEST(GuestFailure, TwoJobsDoNotShareALog) {
  const ScratchFolder folder;
  const auto log = [&](Fabric& fabric) {
    fabric.add_logger(csv_logger(folder.path(), {.version = "same"}));
    fabric.log("loss", 1);
    fabric.save(folder.path() / "saved", {});  // which opens the log
    return fabric;
  };
  const Fabric ended = launch(thread_ranks(1), [&](Fabric& fabric) {
    log(fabric);
    EXPECT_TRUE(launch_throws<Error>(thread_ranks(1), log, {"Another job is writing"}));
    return fabric;
  });
  launch(thread_ranks(1), log);
}

TEST(GuestFailure, OneModelForAllRanksIsRefused) {
  const torch::nn::Sequential captured = make_mlp();
  EXPECT_TRUE(launch_throws<UsageError>(thread_ranks(2), [&](Fabric& fabric) { std::ignore = fabric.setup(captured); },
                                        {"Ranks 0 and 1 have \"0.weight\" in the same memory", "copy_weights"}));
}

TEST(GuestFailure, AJobOfSeveralProcessesIsRefusedAndNamesTheOtherLaunch) {
  const auto nothing = [](Fabric&) {};
  Options options = thread_ranks(2);
  options.num_nodes = 2;
  EXPECT_TRUE(launch_throws<UsageError>(options, nothing, {"num_nodes = 2", "fabric = heddle::launch(options)"}));
  const ScopedVariables launcher("RANK=1 WORLD_SIZE=4");
  EXPECT_TRUE(launch_throws<UsageError>(thread_ranks(2), nothing, {"one of 4", "set num_nodes = 1"}));
  options.num_nodes = 1;
  EXPECT_EQ(launch(options, [](Fabric& fabric) { return fabric.world_size(); }), 2);
}

}  // namespace
}  // namespace heddle::testing::guest_failures
