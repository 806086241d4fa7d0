#include <csignal>

#include "base/text.h"
#include "cluster/two_hosts.h"

namespace heddle::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

using Hosts = TwoHosts;

TEST_F(Hosts, TrainTheClassifierAsOneHostDoes) {
  for (const char* variables :
       {"HEDDLE_STRATEGY=ddp", "HEDDLE_STRATEGY=fsdp HEDDLE_SHARD_SIZE=2", "HEDDLE_STRATEGY=fsdp"}) {
    SCOPED_TRACE(variables);
    Job job = two_ranks_each(variables, classifier());
    job.expect_success();
    expect_the_results_of_one_host(job.out());
  }
}

TEST_F(Hosts, FindWhichRanksShareOneFromRankAndWorldSizeAlone) {
  std::vector<std::unique_ptr<RunningProgram>> pods;
  for (const int rank : {0, 1, 2}) {
    pods.push_back(std::make_unique<RunningProgram>(
        with(concat("RANK=", rank, " WORLD_SIZE=3 MASTER_ADDR=node1 MASTER_PORT=23456"),
             on(1 + (rank % 2), program("heddle") + " doctor --accelerator cpu"))));
  }
  Job job(std::move(pods), 3);
  job.expect_success();
  EXPECT_THAT(job.out(), AllOf(HasSubstr("ranks 0, 2 on node1"), HasSubstr("rank 1 on node2"),
                               HasSubstr("values correct"), ::testing::ContainsRegex("fsdp +passed")));
}

TEST_F(Hosts, SendEachGradientOnceOnTheChosenInterfaceAndHalfIfCompressed) {
  constexpr int kSteps = 40;
  constexpr int kWidth = 20000;
  constexpr double kGradientBytes = 4.0 * ((17 * kWidth) + (4 * (kWidth + 1)));
  struct Run {
    double gradients_sent;
    double loss;
  };
  const auto run = [&](const std::string& variables) {
    const std::int64_t before = bytes_sent(2, "eth1");
    Job job = two_ranks_each(
        concat("HEDDLE_NETWORK_INTERFACE=eth1 TRAINER_WIDTH=", kWidth, " TRAINER_STEPS=", kSteps, " ", variables),
        program("heddle_trainer"));
    job.expect_success();
    const auto weights = texts_after("weights ", job.out());
    EXPECT_THAT(weights, AllOf(::testing::SizeIs(4), ::testing::Each(weights.at(0))));
    const Run result{static_cast<double>(bytes_sent(2, "eth1") - before) / kGradientBytes / kSteps,
                     std::stod(texts_after("step 10 loss ", job.out()).at(0))};
    std::cout << variables << ": " << result.gradients_sent << " gradients sent per step, loss " << result.loss << '\n';
    return result;
  };
  const Run exact = run("HEDDLE_STRATEGY=ddp");
  EXPECT_NEAR(exact.gradients_sent, 1, 0.1);
  // Under zero2 half of the gradient crosses, and then half of the weights, which are never compressed.
  for (const auto& [variables, expected] : {std::pair{"HEDDLE_GRADIENT_COMPRESSION=bf16", 0.5},
                                            {"HEDDLE_GRADIENT_COMPRESSION=fp16 HEDDLE_STRATEGY=zero2", 0.75}}) {
    const Run compressed = run(variables);
    EXPECT_NEAR(compressed.gradients_sent, expected, 0.1);
    EXPECT_NEAR(compressed.loss, exact.loss, 0.02 * exact.loss);
  }
  EXPECT_LT(bytes_sent(2, "eth0"), kGradientBytes);
}

TEST_F(Hosts, NameACutLinkWithinTheDefaultLimit) {
  Job job = two_ranks_each("", program("heddle_scenarios") + " forever");
  job.program_of(0).wait_for_output("launched");
  output_of(on(2, "ip link set eth0 down"));
  job.expect_failure({"has been silent for 20 s", "cut off", "waiting in all_reduce"}, 2);
  EXPECT_THAT(job.program_of(0).errors(), HasSubstr("failed: rank 2 on node2"));
  EXPECT_THAT(job.program_of(2).errors(), HasSubstr("failed: rank 0 on node1"));
}

TEST_F(Hosts, NameACutOfTheCollectivesOwnLink) {
  Job job = two_ranks_each("HEDDLE_NETWORK_INTERFACE=eth1 HEDDLE_WATCHDOG=3",
                           program("heddle_scenarios") + " wait-for-a-signal 3");
  job.program_of(3).wait_for_output("asleep");
  job.program_of(0).wait_for_errors("Still waiting for rank 3");
  output_of(on(2, "ip link set eth1 down"));
  kill(job.process_of(3), SIGUSR2);
  job.expect_failure({"cut off", "ranks 0, 1, 2: waiting in barrier", "rank 3: waiting in barrier"}, 2);
}

TEST_F(Hosts, FailAtTheTimeoutIfTheCollectivesOwnLinkIsCutInMidTransfer) {
  Job job = two_ranks_each("HEDDLE_NETWORK_INTERFACE=eth1 HEDDLE_WATCHDOG=3 HEDDLE_TIMEOUT=12",
                           program("heddle_scenarios") + " large-forever");
  job.program_of(0).wait_for_output("launched");
  for (int look = 0; bytes_sent(1, "eth1") < 100'000'000; ++look) ASSERT_LT(look, 5000);
  output_of(on(2, "ip link set eth1 down"));
  job.expect_failure({}, 2);
  // The job is nearly always moving data. A cut that falls between two transfers is named sooner, by the watchdog.
  EXPECT_THAT(job.errors(), ::testing::AnyOf(AllOf(HasSubstr("Still waiting for the network"),
                                                   HasSubstr("did not arrive within 12 s")),
                                             HasSubstr("the network that carries collectives is cut off")));
}

TEST_F(Hosts, RestartAndResumeWhenALinkComesBack) {
  Job job =
      two_ranks_each("HEDDLE_WATCHDOG=3 " + resumable_training(), "--max-restarts 1 " + program("heddle_trainer"));
  job.program_of(0).wait_for_output("step 50 ");
  output_of(on(2, "ip link set eth0 down"));
  for (const int rank : {0, 2}) job.program_of(rank).wait_for_errors("Restart 1 of 1");
  output_of(on(2, "ip link set eth0 up"));
  expect_the_weights_of_an_undisturbed_run(job);
}

}  // namespace
}  // namespace heddle::testing
