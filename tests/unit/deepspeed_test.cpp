#include <fstream>

#include "config/job_config.h"
#include "support/expect.h"
#include "support/job.h"
#include "support/scratch_folder.h"

namespace heddle::testing {
namespace {

struct UnitDeepSpeed : ::testing::Test {
  ScratchFolder folder;

  Options with_file(const std::string& text, Options options = {.accelerator = "cpu", .strategy = "deepspeed"}) {
    options.deepspeed_config = folder.path() / "ds.json";
    std::ofstream(options.deepspeed_config, std::ios::binary) << text;
    return options;
  }

  ::testing::AssertionResult is_refused(const std::string& text, std::initializer_list<std::string> parts,
                                        const Options& options = {}) {
    return throws<UsageError>([&] { resolve_config(with_file(text, options), 2); }, parts);
  }

  /// Whether each of some steps with this gradient was skipped.
  std::vector<bool> skips(const std::string& fp16, const std::vector<double>& gradients) {
    auto fabric = launch(with_file(R"({"fp16": {"enabled": true, )" + fp16 + "}}"));
    auto model = fabric.setup(torch::nn::Linear(1, 1));
    auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 0.0));
    std::vector<bool> skipped;
    for (const double gradient : gradients) {
      optimizer.zero_grad();
      fabric.backward(model(torch::ones({1, 1})).sum() * gradient);
      optimizer.step();
      skipped.push_back(optimizer.step_was_skipped());
    }
    return skipped;
  }
};

TEST_F(UnitDeepSpeed, NamesResolveAsInFabric) {
  for (const auto& [name, resolved] :
       std::map<std::string, std::string>{{"deepspeed", "zero2"},
                                          {"deepspeed_stage_1", "zero1"},
                                          {"deepspeed_stage_3", "fsdp"},
                                          {"deepspeed_stage_2_offload", "zero2_offload"},
                                          {"deepspeed_stage_3_offload", "fsdp_cpu_offload"}}) {
    EXPECT_EQ(launch({.accelerator = "cpu", .strategy = name}).strategy().name(), resolved);
  }
}

TEST_F(UnitDeepSpeed, ReadsAFileAsWindowsSavesIt) {
  const JobConfig config = resolve_config(with_file("\xEF\xBB\xBF{\r\n"
                                                    R"(
      "train_batch_size": 6.4e1, "train_micro_batch_size_per_gpu": 8, "gradient_accumulation_steps": "auto",
      "gradient_clipping": 0.5, "bf16": {"enabled": true}, "fp16": {"enabled": "auto"}, "steps_per_print": 10,
      "optimizer": {"type": "AdamW", "params": {"lr": 3e-4, "betas": [0.9, 0.95], "eps": "auto"}},
      "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 100}},
      "zero_optimization": {"stage": 3, "reduce_bucket_size": 2e8, "stage3_prefetch_bucket_size": 5e7,
                            "offload_optimizer": {"device": "cpu", "pin_memory": true}})"
                                                    "\r\n}\r\n"),
                                          2);
  EXPECT_EQ(config.sharding, (Sharding{3, true, false}));
  EXPECT_EQ(config.precision, "bf16-mixed");
  EXPECT_EQ(config.bucket_elements, 50'000'000);
  EXPECT_EQ(config.max_gradient_norm, 0.5);
  EXPECT_EQ(config.deepspeed.global_batch_size, 64);
  EXPECT_EQ(config.deepspeed.accumulation_steps, 4);
  EXPECT_EQ(config.deepspeed.optimizer->params,
            (std::map<std::string, double>{{"lr", 3e-4}, {"betas.0", 0.9}, {"betas.1", 0.95}}));
  EXPECT_EQ(config.deepspeed.scheduler->params.at("warmup_num_steps"), 100);
  EXPECT_TRUE(
      contains(config.notices.back(), {"no effect: steps_per_print, zero_optimization.offload_optimizer.pin_memory."}));
}

TEST_F(UnitDeepSpeed, BadFilesAreNamedByLineOrKey) {
  EXPECT_TRUE(is_refused("{\r\n\"a\": 1,\r\n\"b\": True\r\n}", {"ds.json", "line 3"}));
  EXPECT_TRUE(is_refused("", {"ds.json", "line 1"}));
  EXPECT_TRUE(is_refused(std::string("\xFF\xFE{\0}\0", 6), {"UTF-16"}));
  EXPECT_TRUE(is_refused("[]", {"one JSON object"}));
  EXPECT_TRUE(is_refused(R"({"fp16": {}, "fp16": {}})", {"\"fp16\" appears twice"}));
  EXPECT_TRUE(is_refused(R"({"zero_optimization": {"stage": 4}})", {"zero_optimization.stage", "0 to 3"}));
  EXPECT_TRUE(is_refused(R"({"gradient_clipping": "1.0"})", {"gradient_clipping", "\"1.0\""}));
  EXPECT_TRUE(is_refused(R"({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}})", {"nvme"}));
  EXPECT_TRUE(throws<UsageError>([] { resolve_config({.deepspeed_config = "absent.json"}, 1); },
                                 {"absent.json", "No such file"}));
}

TEST_F(UnitDeepSpeed, ContradictionsAreErrors) {
  EXPECT_TRUE(
      is_refused(R"({"train_batch_size": 10, "train_micro_batch_size_per_gpu": 4})", {"(10)", "(4)", "2 ranks"}));
  EXPECT_TRUE(is_refused(R"({"zero_optimization": {"stage": 1}})", {"zero1", "fsdp"}, {.strategy = "fsdp"}));
  EXPECT_TRUE(
      is_refused(R"({"fp16": {"enabled": true}})", {"fp16.enabled", "bf16-mixed"}, {.precision = "bf16-mixed"}));
  auto fabric = launch(with_file(R"({"optimizer": {"type": "Adam", "params": {"lr": 0.01}}})"));
  const auto model = fabric.setup(torch::nn::Linear(1, 1));
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.setup(torch::optim::SGD(model->parameters(), 0.01)); },
                                 {"Adam", "sgd"}));
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = fabric.setup(torch::optim::AdamW(model->parameters(), 0.5)); },
                                 {"0.01", "0.5"}));
  EXPECT_NO_THROW(std::ignore = fabric.setup(torch::optim::AdamW(model->parameters(), 0.01)));
}

TEST_F(UnitDeepSpeed, ClippingHappensInTheStep) {
  auto fabric = launch(with_file(R"({"gradient_clipping": 0.25})"));
  auto model = fabric.setup(torch::nn::Linear(torch::nn::LinearOptions(1, 1).bias(false)));
  const double before = model->parameters()[0].item<double>();
  auto optimizer = fabric.setup(torch::optim::SGD(model->parameters(), 1.0));
  fabric.backward(model(torch::full({1, 1}, 9.0)).sum());
  optimizer.step();
  EXPECT_NEAR(model->parameters()[0].item<double>(), before - 0.25, 1e-6);
}

TEST_F(UnitDeepSpeed, LossScaleSettingsTakeEffect) {
  // A gradient of 100 overflows fp16 at a scale of 1024, and fits at 512.
  using Skips = std::vector<bool>;
  EXPECT_EQ(skips(R"("initial_scale_power": 10, "hysteresis": 3)", {100, 100, 100, 100}),
            (Skips{true, true, true, false}));
  EXPECT_EQ(skips(R"("initial_scale_power": 9, "loss_scale_window": 2)", {100, 100, 100}), (Skips{false, false, true}));
  EXPECT_EQ(skips(R"("loss_scale": 1024)", {100, 100, 100, 1}), (Skips{true, true, true, false}));
  EXPECT_THROW(skips(R"("initial_scale_power": 10, "min_loss_scale": 1024)", {100, 100, 100}), Error);
}

}  // namespace
}  // namespace heddle::testing
