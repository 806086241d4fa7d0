#pragma once

#include <torch/optim/optimizer.h>

#include <string>
#include <vector>

#include "config/job_config.h"

namespace heddle {

/// Throws a `UsageError` if one of LibTorch's optimizers contradicts the one that a DeepSpeed file declares. Returns
/// notices of the other ways in which DeepSpeed would have trained differently.
[[nodiscard]] std::vector<std::string> check_against_declared(const torch::optim::Optimizer& optimizer,
                                                              const JobConfig& config);

}  // namespace heddle
