#pragma once

#include <heddle/module.h>

#include <functional>
#include <memory>

#include "step/runtime.h"

namespace heddle {

/// See `Fabric::setup`. `builds` says that `get_model` runs the model's constructor.
void set_up_model(detail::Runtime& job, const std::function<std::shared_ptr<torch::nn::Module>()>& get_model,
                  bool builds, const ModuleOptions& options, CallSite site);

}  // namespace heddle
