#include "optim/declared_optimizer.h"

#include <heddle/error.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <cctype>
#include <cmath>

#include "base/text.h"

namespace heddle {
namespace {

namespace optim = torch::optim;
using Component = DeepSpeedConfig::Component;

template <class Options>
Component describe_as(const char* type, const Options& options) {
  Component found{type, {{"lr", options.lr()}, {"weight_decay", options.weight_decay()}}};
  if constexpr (requires { options.eps(); }) found.params["eps"] = options.eps();
  if constexpr (requires { options.momentum(); }) found.params["momentum"] = options.momentum();
  if constexpr (requires { options.betas(); })
    std::tie(found.params["betas.0"], found.params["betas.1"]) = options.betas();
  return found;
}

std::optional<Component> describe(const optim::OptimizerOptions& options) {
  if (const auto* o = dynamic_cast<const optim::SGDOptions*>(&options)) return describe_as("sgd", *o);
  if (const auto* o = dynamic_cast<const optim::AdamOptions*>(&options)) return describe_as("adam", *o);
  if (const auto* o = dynamic_cast<const optim::AdamWOptions*>(&options)) return describe_as("adamw", *o);
  if (const auto* o = dynamic_cast<const optim::AdagradOptions*>(&options)) return describe_as("adagrad", *o);
  if (const auto* o = dynamic_cast<const optim::RMSpropOptions*>(&options)) return describe_as("rmsprop", *o);
  return std::nullopt;
}

[[noreturn]] void contradict(const std::string& declared, const std::string& found) {
  throw UsageError(concat("[setup] The DeepSpeed file's optimizer has ", declared, ", but the program's has ", found,
                          ". Build it from fabric.deepspeed().optimizer, or write \"auto\" in the file."));
}

}  // namespace

void check_against_declared(const optim::Optimizer& optimizer, const Component& declared) {
  const auto defaults = describe(optimizer.defaults());
  if (!defaults) return;
  std::string type = declared.type;
  std::ranges::transform(type, type.begin(), [](unsigned char c) { return std::tolower(c); });
  // DeepSpeed's "Adam" decouples weight decay unless told otherwise.
  if (type != defaults->type && (type != "adam" || defaults->type != "adamw")) {
    contradict("type " + declared.type, "type " + defaults->type);
  }
  for (const auto& entry : declared.params) {
    const auto found = defaults->params.find(entry.first);
    if (found == defaults->params.end()) continue;
    // Groups may differ, as when biases go without weight decay.
    const auto agrees = [&](const optim::OptimizerParamGroup& group) {
      const double value = describe(group.options()).value_or(*defaults).params[entry.first];
      return std::abs(value - entry.second) <= 1e-6 * std::abs(entry.second);
    };
    if (std::ranges::none_of(optimizer.param_groups(), agrees)) {
      contradict(concat(entry.first, " = ", entry.second), concat(entry.first, " = ", found->second));
    }
  }
}

}  // namespace heddle
