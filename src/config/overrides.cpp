#include "config/overrides.h"

#include "base/text.h"
#include "os/environment.h"

namespace heddle {
namespace {

template <int Least, class Result = int>
Result at_least(const std::string& text) {
  const int value = parse_integer(text).value_or(-1);
  if (value < Least)
    throw UsageError(concat("[options] \"", text, "\" is not a whole number of at least ", Least, "."));
  return Result(value);
}

bool boolean(const std::string& text) {
  static constexpr auto kSpellings = std::to_array<detail::Spelling>({{"1"}, {"0"}, {"true", "1"}, {"false", "0"}});
  return detail::parse_choice("switch", kSpellings, text) == "1";
}

}  // namespace

std::vector<std::string> apply_overrides(Options& options) {
  std::vector<std::string> applied;
  const auto apply = [&](const char* variable, auto& field, const auto& parse) {
    const auto text = read_variable(variable);
    if (!text) return;
    try {
      field = parse(*text);
    } catch (const UsageError& error) {
      throw UsageError(concat(error.what(), " The value came from ", variable, "."));
    }
    applied.push_back(concat(variable, "=", *text, " overrides the program's option."));
  };
  const auto as_is = [](const std::string& text) { return text; };
  apply("HEDDLE_ACCELERATOR", options.accelerator, as_is);
  apply("HEDDLE_DEVICES", options.devices, as_is);
  apply("HEDDLE_STRATEGY", options.strategy, as_is);
  apply("HEDDLE_PRECISION", options.precision, as_is);
  apply("HEDDLE_NUM_NODES", options.num_nodes, at_least<1>);
  apply("HEDDLE_TENSOR_PARALLEL", options.tensor_parallel, at_least<1>);
  apply("HEDDLE_TIMEOUT", options.timeout, at_least<1, std::chrono::seconds>);
  apply("HEDDLE_TUNE", options.tune, boolean);
  apply("HEDDLE_SHARD_SIZE", options.shard_size, at_least<1>);
  apply("HEDDLE_DEEPSPEED_CONFIG", options.deepspeed_config, as_is);
  apply("HEDDLE_WATCHDOG", options.watchdog, at_least<0, std::chrono::seconds>);
  apply("HEDDLE_NON_FINITE_LOSS", options.non_finite_loss, as_is);
  apply("HEDDLE_NODE_RANK", options.node_rank, at_least<0>);
  apply("HEDDLE_MAIN_ADDRESS", options.main_address, as_is);
  apply("HEDDLE_MAIN_PORT", options.main_port, at_least<1>);
  apply("HEDDLE_JOB_ID", options.job_id, as_is);
  apply("HEDDLE_NETWORK_INTERFACE", options.network_interface, as_is);
  apply("HEDDLE_GRADIENT_COMPRESSION", options.gradient_compression, as_is);
  apply("HEDDLE_SYNC_BATCH_NORM", options.sync_batch_norm, boolean);
  apply("HEDDLE_RANKS_PER_DEVICE", options.ranks_per_device, at_least<1>);
  apply("HEDDLE_TF32", options.tf32, boolean);
  apply("HEDDLE_CUDNN_BENCHMARK", options.cudnn_benchmark, boolean);
  return applied;
}

std::optional<bool> read_switch(const char* variable) try {
  const auto text = read_variable(variable);
  return text ? std::optional(boolean(*text)) : std::nullopt;
} catch (const UsageError& error) {
  throw UsageError(concat(error.what(), " The value came from ", variable, "."));
}

}  // namespace heddle
