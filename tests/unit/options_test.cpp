#include "base/text.h"
#include "config/precision_policy.h"
#include "support/expect.h"
#include "support/job.h"
#include "support/scoped_variables.h"

namespace heddle::testing {
namespace {

::testing::AssertionResult launch_throws(const Options& options, std::initializer_list<std::string> parts) {
  return throws<UsageError>([&] { std::ignore = launch(options); }, parts);
}

TEST(UnitOptions, TakeLiteralsAndStringsAndPrint) {
  const char* pointer = "BF16-mixed";
  EXPECT_EQ(concat(Precision("32"), " ", Precision(pointer), " ", Strategy(std::string("ddp"))),
            "32-true bf16-mixed ddp");
  EXPECT_EQ(concat(Devices(2), " ", Devices("3"), " ", Devices("0, 2"), " ", Devices("1,"), " ", Devices(-1)),
            "2 3 0,2 1, auto");
}

TEST(UnitOptions, ATypoAtRunTimeListsTheValidNames) {
  EXPECT_TRUE(throws<UsageError>([] { Strategy(std::string("dpp")); }, {"\"dpp\"", "auto, ddp"}));
  EXPECT_TRUE(throws<UsageError>([] { Precision(std::string("16")); }, {"16-mixed", "16-true"}));
  EXPECT_TRUE(throws<UsageError>([] { Accelerator(std::string("cdua")); }, {"cpu, cuda"}));
}

TEST(UnitOptions, BadDevicesAreRefused) {
  EXPECT_TRUE(throws<UsageError>([] { std::ignore = launch({.devices = 0}); }, {"devices = 0", "at least 1"}));
  for (const std::string text : {"0", "", "two", "-2", "1.5", "0,0", ",", "1,,2", "300,", "99999999999"}) {
    EXPECT_TRUE(throws<UsageError>([&] { Devices{text}; }, {'"' + text + '"'}));
  }
  EXPECT_TRUE(launch_throws({.accelerator = "cpu", .devices = "0,1"}, {"number of ranks"}));
}

TEST(UnitOptions, WhatTheMachineLacksIsAnErrorNotAFallback) {
  EXPECT_TRUE(launch_throws({.accelerator = "tpu"}, {"\"tpu\" is not available", "This machine has: cpu"}));
#ifndef __APPLE__
  EXPECT_TRUE(launch_throws({.accelerator = "mps"}, {"\"mps\" is not available"}));
#endif
  EXPECT_TRUE(launch_throws({.accelerator = "cpu", .devices = 3, .tensor_parallel = 2}, {"must divide the 3 ranks"}));
  EXPECT_TRUE(launch_throws({.accelerator = "cpu", .devices = 4, .shard_size = 3}, {"shard_size = 3"}));
  EXPECT_TRUE(launch_throws({.num_nodes = 2}, {"num_nodes = 2"}));
  EXPECT_TRUE(launch_throws({.timeout = std::chrono::seconds(0)}, {"timeout"}));
  const ScopedVariables launcher("WORLD_SIZE=2");
  EXPECT_TRUE(launch_throws({}, {"WORLD_SIZE=2"}));
}

TEST(UnitOptions, MpsTakesEveryPrecisionButFp64) {
  EXPECT_TRUE(throws<UsageError>([] { require_precision_fits("64", c10::kMPS); }, {"no fp64", "32-true", "cpu"}));
  EXPECT_NO_THROW(require_precision_fits("64-true", c10::kCPU));
  for (const std::string name : {"32-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true"}) {
    EXPECT_NO_THROW(require_precision_fits(Precision(name), c10::kMPS)) << name;
  }
}

TEST(UnitOptions, DefaultsResolveToOneRank) {
  const ScopedVariables not_a_cluster("MASTER_ADDR=127.0.0.1");
  const auto fabric = launch({.accelerator = "cpu"});
  EXPECT_EQ(fabric.world_size(), 1);
  EXPECT_EQ(fabric.strategy(), "ddp");
  EXPECT_EQ(fabric.precision(), "32");
  EXPECT_EQ(&fabric.out(), &std::cout);
}

TEST(UnitOptions, ABadVariableIsNamed) {
  for (const char* name :
       {"HEDDLE_ACCELERATOR", "HEDDLE_DEVICES", "HEDDLE_STRATEGY", "HEDDLE_PRECISION", "HEDDLE_NUM_NODES",
        "HEDDLE_TENSOR_PARALLEL", "HEDDLE_TIMEOUT", "HEDDLE_TUNE", "HEDDLE_BACKEND", "HEDDLE_WATCHDOG",
        "HEDDLE_NON_FINITE_LOSS", "HEDDLE_NODE_RANK", "HEDDLE_MAIN_PORT", "HEDDLE_GRADIENT_COMPRESSION"}) {
    const ScopedVariables variable(concat(name, "=2x"));
    EXPECT_TRUE(launch_throws({}, {name, "\"2x\""}));
  }
}

}  // namespace
}  // namespace heddle::testing
