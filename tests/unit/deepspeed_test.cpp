#include <fstream>

#include "base/text.h"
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

  JobConfig config_of(const std::string& text, Strategy strategy = "deepspeed") {
    return resolve_config(with_file(text, {.strategy = strategy}), 2);
  }
  std::string notices_of(const std::string& text, Strategy strategy = "deepspeed") {
    return join(config_of(text, strategy).notices, "\n");
  }

  /// What `setup` prints for the file's optimizer and the program's.
  template <class O, class Settings>
  std::string notices_at_setup(const std::string& declared, const Settings& settings) {
    auto fabric = launch(with_file(R"({"optimizer": )" + declared + "}"));
    const auto model = fabric.setup(torch::nn::Linear(1, 1));
    ::testing::internal::CaptureStderr();
    std::ignore = fabric.setup(O(model->parameters(), settings));
    return ::testing::internal::GetCapturedStderr();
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

TEST_F(UnitDeepSpeed, AFileBeyondALimitIsRefusedByName) {
  EXPECT_TRUE(
      is_refused("{\"a\":" + std::string(20000, '[') + std::string(20000, ']') + "}", {"ds.json", "32 levels"}));
  EXPECT_TRUE(is_refused("{\"a\":[" + join(std::vector<int>(70000)) + "]}", {"ds.json", "65536 values"}));
  EXPECT_TRUE(is_refused("{\"" + std::string(2000, 'a') + "\": [1, 2]}", {"ds.json", "1024 bytes"}));
  EXPECT_TRUE(throws<UsageError>([] { resolve_config({.deepspeed_config = "/dev/zero"}, 1); },
                                 {"/dev/zero", "more than 4194304 bytes"}));
}

// The expected values in the next four are from DeepSpeed 0.19's runtime/{config,constants,engine}.py and
// zero/config.py.

TEST_F(UnitDeepSpeed, DefaultsThatDifferAreKeptAndNamedUntilTheFileSettlesThem) {
  EXPECT_EQ(config_of("{}").sharding.stage, 2);
  EXPECT_EQ(config_of("{}").max_gradient_norm, std::nullopt);
  EXPECT_TRUE(contains(notices_of("{}"), {R"("zero_optimization": {"stage": 0})", R"("gradient_clipping": 1.0)"}));
  for (const Strategy strategy : {Strategy("auto"), Strategy("fsdp")})
    EXPECT_EQ(notices_of(R"({"gradient_clipping": 0})", strategy), "");

  const auto with_optimizer = [&](const std::string& optimizer) {
    return notices_of(R"({"zero_optimization": {"stage": 0}, "gradient_clipping": 1, "optimizer": )" + optimizer + "}");
  };
  EXPECT_TRUE(contains(with_optimizer(R"({"type": "Adam", "params": {"weight_decay": 0.1}})"),
                       {R"("type": "AdamW")", R"("adam_w_mode": false)"}));
  EXPECT_EQ(with_optimizer(R"({"type": "Adam", "params": {"weight_decay": 0.1, "adam_w_mode": false}})"), "");
  EXPECT_EQ(with_optimizer(R"({"type": "AdamW", "params": {"weight_decay": 0.1}})"), "");
  EXPECT_EQ(with_optimizer(R"({"type": "Adam", "params": {"weight_decay": 0}})"), "");
}

TEST_F(UnitDeepSpeed, SetupNamesAnOptimizerThatDeepSpeedWouldHaveBuiltOtherwise) {
  using torch::optim::Adam;
  using torch::optim::AdamW;
  const torch::optim::AdamWOptions usual;
  EXPECT_TRUE(contains(notices_at_setup<AdamW>(R"({"type": "AdamW"})", usual), {"weight_decay = 0,", "has 0.01"}));
  EXPECT_EQ(notices_at_setup<AdamW>(R"({"type": "AdamW", "params": {"weight_decay": "auto"}})", usual), "");
  EXPECT_EQ(notices_at_setup<AdamW>(R"({"type": "AdamW", "params": {"torch_adam": true}})", usual), "");

  const std::string decoupled = R"({"type": "Adam", "params": {"weight_decay": 0.01, "adam_w_mode": true}})";
  EXPECT_EQ(notices_at_setup<AdamW>(decoupled, usual), "");
  EXPECT_TRUE(contains(notices_at_setup<Adam>(decoupled, torch::optim::AdamOptions().weight_decay(0.01)),
                       {"adam_w_mode", "torch::optim::AdamW"}));
}

TEST_F(UnitDeepSpeed, OneBatchKeyAloneGivesTheOthers) {
  const auto sizes_in = [&](const std::string& text) {
    const DeepSpeedConfig sizes = config_of(text).deepspeed;
    return concat(sizes.global_batch_size.value_or(0), ' ', sizes.batch_size.value_or(0), ' ',
                  sizes.accumulation_steps.value_or(0));
  };
  EXPECT_EQ(sizes_in(R"({"train_batch_size": 64})"), "64 32 1");
  EXPECT_EQ(sizes_in(R"({"train_micro_batch_size_per_gpu": 8})"), "16 8 1");
  EXPECT_EQ(sizes_in(R"({"gradient_accumulation_steps": 4})"), "0 0 4");
  EXPECT_EQ(sizes_in(R"({"train_batch_size": 64, "gradient_accumulation_steps": "auto"})"), "64 0 0");
}

TEST_F(UnitDeepSpeed, OlderSpellingsTakeEffect) {
  EXPECT_EQ(config_of(R"({"zero_optimization": true})").sharding, Sharding{1});
  EXPECT_EQ(config_of(R"({"zero_optimization": false})").sharding, Sharding{0});
  EXPECT_TRUE(contains(notices_of(R"({"zero_optimization": true})", "fsdp"), {"stage 1", "fsdp"}));
  EXPECT_EQ(config_of(R"({"zero_optimization": {"stage": 3, "cpu_offload_param": true}})").sharding,
            (Sharding{3, true, true}));
  EXPECT_EQ(config_of(R"({"zero_optimization": {"cpu_offload_param": true}})", "zero2_offload").sharding,
            (Sharding{2, true, false}));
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
