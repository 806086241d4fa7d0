#include "config/job_config.h"

#include <cmath>
#include <limits>
#include <utility>

#include "base/lower_case.h"
#include "base/text.h"
#include "config/json_file.h"

namespace heddle {
namespace {

constexpr std::int64_t kLargest = std::numeric_limits<int>::max();

bool leaves_it_to_the_file(Strategy asked) { return asked == "auto" || asked == "deepspeed"; }

std::optional<bool> read_offload(JsonFile& file, const std::string& section) {
  const std::string key = "zero_optimization." + section + ".device";
  const auto device = file.text(key);
  if (device && device != "cpu" && device != "none") {
    file.fail(concat(key, " is \"", *device, "\", but Heddle offloads to \"cpu\" or \"none\""));
  }
  return device ? std::optional(*device == "cpu") : std::nullopt;
}

void read_stage(JsonFile& file, Strategy asked, JobConfig& config) {
  int& stage = config.sharding.stage;
  if (file.has_flag("zero_optimization")) {
    const int in_file = file.flag("zero_optimization") == true ? 1 : 0;
    if (leaves_it_to_the_file(asked)) stage = in_file;
    if (stage != in_file) {
      config.notices.push_back(
          concat("zero_optimization asks for stage ", in_file, ", but the strategy option, ", asked, ", decides."));
    }
  } else if (const auto in_file = file.integer("zero_optimization.stage", 0, 3)) {
    stage = static_cast<int>(*in_file);
  } else if (asked == "deepspeed") {
    config.notices.emplace_back(
        R"(The DeepSpeed file names no stage. DeepSpeed then uses stage 0, and Heddle stage 2. To settle it, write )"
        R"("zero_optimization": {"stage": 0}, or 2.)");
  }
}

void read_sharding(JsonFile& file, Strategy asked, JobConfig& config) {
  Sharding& sharding = config.sharding;
  read_stage(file, asked, config);
  const auto older_spelling = file.flag("zero_optimization.cpu_offload");
  sharding.offloads_optimizer =
      read_offload(file, "offload_optimizer").value_or(older_spelling.value_or(sharding.offloads_optimizer));
  if (file.flag("zero_optimization.cpu_offload_param") == true) sharding.offloads_parameters = true;
  sharding.offloads_parameters = read_offload(file, "offload_param").value_or(sharding.offloads_parameters);
  if (sharding.offloads_parameters && !sharding.shards_parameters()) {
    sharding.offloads_parameters = false;
    config.notices.emplace_back("zero_optimization.offload_param has no effect below stage 3.");
  }

  const Sharding named = sharding_of(asked);
  if (!leaves_it_to_the_file(asked) &&
      (sharding.stage != named.stage || (named.offloads_optimizer && sharding != named))) {
    file.fail(concat("it asks for ", name_of({sharding.stage}),
                     " with its own offload settings, but the strategy option is ", asked,
                     ". Set the option to \"deepspeed\" to let the file decide"));
  }
  if (sharding.offloads_optimizer && !sharding.shards_optimizer()) file.fail("offloading needs stage 1, 2 or 3");
  if (sharding.offloads_parameters && !std::exchange(sharding.offloads_optimizer, true)) {
    config.notices.emplace_back("The optimizer follows the offloaded parameters to the host.");
  }
}

void read_bucket_size(JsonFile& file, JobConfig& config) {
  // One bucket serves reducing and gathering, so the tightest limit on either sets its size.
  std::vector<std::string> keys = {"reduce_bucket_size", "allgather_bucket_size"};
  if (config.sharding.shards_parameters()) keys.emplace_back("stage3_prefetch_bucket_size");
  for (const std::string& key : keys) {
    const auto elements = file.integer("zero_optimization." + key, 0, std::int64_t{1} << 50);
    if (elements > 0)
      config.bucket_elements = std::min(config.bucket_elements.value_or(kLargest), elements.value_or(0));
  }
}

void read_precision(JsonFile& file, JobConfig& config) {
  const auto fp16 = file.flag("fp16.enabled");
  auto bf16 = file.flag("bf16.enabled");
  if (!bf16) bf16 = file.flag("bfloat16.enabled");
  if (fp16 == true && bf16 == true) file.fail("fp16 and bf16 are both enabled");
  const Precision asked = config.precision;
  const auto apply = [&](const char* name, std::optional<bool> enabled, Precision mixed, Precision pure) {
    const bool already = asked == mixed || asked == pure;
    if (!enabled || *enabled == already) return;
    if (!*enabled || asked != "32-true") {
      file.fail(concat(name, ".enabled is ", *enabled ? "true" : "false", ", but the precision option is ", asked,
                       ". Make them agree, or write \"auto\" in the file"));
    }
    config.precision = mixed;
  };
  apply("fp16", fp16, "16-mixed", "16-true");
  apply("bf16", bf16, "bf16-mixed", "bf16-true");

  // Defaults as in DeepSpeed.
  const double fixed_scale = file.number("fp16.loss_scale", 0).value_or(0);
  const auto power = static_cast<int>(file.integer("fp16.initial_scale_power", 0, 60).value_or(16));
  config.loss_scaling = {.initial = fixed_scale > 0 ? fixed_scale : std::ldexp(1.0, power),
                         .dynamic = fixed_scale == 0,
                         .window = static_cast<int>(file.integer("fp16.loss_scale_window", 1, kLargest).value_or(1000)),
                         .hysteresis = static_cast<int>(file.integer("fp16.hysteresis", 0, kLargest).value_or(2)),
                         .minimum = std::max(file.number("fp16.min_loss_scale", 0).value_or(1), LossScaling().minimum)};
}

void read_clipping(JsonFile& file, JobConfig& config) {
  const auto norm = file.number("gradient_clipping", 0);
  if (norm > 0) config.max_gradient_norm = norm;
  if (norm || file.is_auto("gradient_clipping")) return;
  config.notices.emplace_back(
      R"(The DeepSpeed file gives no gradient_clipping. DeepSpeed then clips to a norm of 1.0, and Heddle does not )"
      R"(clip. To settle it, write "gradient_clipping": 1.0, or 0.)");
}

void read_batch_sizes(JsonFile& file, int data_ranks, DeepSpeedConfig& sizes) {
  auto& total = sizes.global_batch_size = file.integer("train_batch_size", 1, kLargest);
  auto& each = sizes.batch_size = file.integer("train_micro_batch_size_per_gpu", 1, kLargest);
  auto& passes = sizes.accumulation_steps = file.integer("gradient_accumulation_steps", 1, kLargest);
  // With "auto", the loop decides how to split a step.
  if (!passes && total.has_value() != each.has_value() && !file.is_auto("gradient_accumulation_steps") &&
      !file.is_auto(total ? "train_micro_batch_size_per_gpu" : "train_batch_size")) {
    passes = 1;
  }
  const std::int64_t product = std::min(each.value_or(1) * passes.value_or(1), kLargest + 1) * data_ranks;
  if (!total) {
    if (each && passes) total = product;
    return;
  }
  if (each && passes ? *total != product : *total % product != 0) {
    const auto show = [](const auto& value) { return value ? std::to_string(*value) : "auto"; };
    file.fail(concat("train_batch_size (", *total, ") must be train_micro_batch_size_per_gpu (", show(each),
                     ") x gradient_accumulation_steps (", show(passes), ") x ", data_ranks, " ranks"));
  }
  if (each && !passes) passes = *total / product;
  if (passes && !each) each = *total / product;
}

std::optional<DeepSpeedConfig::Component> read_component(JsonFile& file, const std::string& section) {
  const auto type = file.text(section + ".type");
  if (!type) return std::nullopt;
  return DeepSpeedConfig::Component{*type, file.numbers_under(section + ".params")};
}

/// The loop builds the optimizer, with LibTorch's defaults, which are not DeepSpeed's.
void read_optimizer(JsonFile& file, JobConfig& config) {
  const auto& optimizer = config.deepspeed.optimizer = read_component(file, "optimizer");
  const std::string type = optimizer ? in_lower_case(optimizer->type) : "";
  if (type != "adam" && type != "adamw") return;
  const auto is_on = [&](const char* name) {
    return optimizer->params.contains(name) && optimizer->params.at(name) != 0;
  };
  const bool names_mode = optimizer->params.contains("adam_w_mode");
  const bool is_pytorchs_adamw = is_on("torch_adam") && (type == "adamw" || !names_mode || is_on("adam_w_mode"));
  config.implied_optimizer_params = {{"lr", 1e-3},
                                     {"betas.0", 0.9},
                                     {"betas.1", 0.999},
                                     {"eps", 1e-8},
                                     {"weight_decay", is_pytorchs_adamw ? 0.01 : 0}};
  std::erase_if(config.implied_optimizer_params, [&](const auto& entry) {
    const std::string key = "optimizer.params." + entry.first;
    return optimizer->params.contains(entry.first) || file.is_auto(key) ||
           (entry.first.starts_with("betas") && file.is_auto("optimizer.params.betas"));
  });
  if (type == "adam" && !names_mode && (is_on("weight_decay") || file.is_auto("optimizer.params.weight_decay"))) {
    config.notices.emplace_back(
        R"(The DeepSpeed file's optimizer is "Adam" with weight decay. DeepSpeed then decays as AdamW does, and )"
        R"(LibTorch's Adam does not. To settle it, write "type": "AdamW", or "adam_w_mode": false in its params.)");
  }
}

}  // namespace

JobConfig resolve_config(const Options& options, int data_ranks) {
  JobConfig config{.sharding = sharding_of(options.strategy),
                   .precision = options.precision,
                   .non_finite_loss = options.non_finite_loss,
                   .syncs_batch_norm = options.sync_batch_norm};
  if (options.deepspeed_config.empty()) return config;

  JsonFile file(options.deepspeed_config);
  read_sharding(file, options.strategy, config);
  read_bucket_size(file, config);
  read_precision(file, config);
  read_clipping(file, config);
  read_batch_sizes(file, data_ranks, config.deepspeed);
  read_optimizer(file, config);
  config.deepspeed.scheduler = read_component(file, "scheduler");
  if (config.deepspeed.scheduler) {
    config.notices.emplace_back("The file's scheduler is for the loop to build, from fabric.deepspeed().scheduler.");
  }
  if (const auto unread = file.unread_keys(); !unread.empty()) {
    config.notices.push_back(
        concat("Keys of ", options.deepspeed_config.string(), " that have no effect: ", join(unread), "."));
  }
  return config;
}

}  // namespace heddle
