#pragma once

#include <heddle/checkpoint.h>
#include <torch/nn/module.h>

#include <filesystem>

#include "step/runtime.h"

/// See `Fabric::save_weights` and `load_weights`.
namespace heddle {

void save_model_weights(detail::Runtime& job, const std::filesystem::path& path, const torch::nn::Module* model,
                        const SaveWeightsOptions& options, CallSite site);
Mismatches load_model_weights(Group& world, const std::filesystem::path& path, const torch::nn::Module* model,
                              const WeightsOptions& options, CallSite site);

}  // namespace heddle
