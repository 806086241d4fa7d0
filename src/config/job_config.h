#pragma once

#include <heddle/deepspeed.h>
#include <heddle/options.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "config/loss_scaling.h"
#include "config/sharding.h"

namespace heddle {

/// How a job trains: its options and their DeepSpeed file, merged and checked.
struct JobConfig {
  Sharding sharding;
  Precision precision = "32-true";
  LossScaling loss_scaling = {};
  std::optional<std::int64_t> bucket_elements = {};
  /// Applied at every step.
  std::optional<double> max_gradient_norm = {};
  NonFiniteLoss non_finite_loss = "stop";
  bool syncs_batch_norm = false;
  DeepSpeedConfig deepspeed = {};
  /// DeepSpeed's defaults for the optimizer's numbers that the file leaves out.
  std::map<std::string, double> implied_optimizer_params = {};
  /// For rank 0 to print.
  std::vector<std::string> notices = {};
};

JobConfig resolve_config(const Options& options, int data_ranks);

}  // namespace heddle
