#include "optim/declared_optimizer.h"

#include <heddle/error.h>

#include <algorithm>
#include <cmath>

#include "base/lower_case.h"
#include "base/text.h"
#include "optim/stock_optimizers.h"

namespace heddle {
namespace {

namespace optim = torch::optim;
using Component = DeepSpeedConfig::Component;

/// As a DeepSpeed file would declare it. Empty for an optimizer that such a file cannot name.
std::optional<Component> declaration_of(const optim::OptimizerOptions& options) {
  const StockOptimizer* stock = find_stock_optimizer(options);
  if (stock == nullptr || !stock->elementwise) return std::nullopt;
  return Component{in_lower_case(stock->name), numbers_in(options)};
}

[[noreturn]] void contradict(const std::string& declared, const std::string& found) {
  throw UsageError(concat("[setup] The DeepSpeed file's optimizer has ", declared, ", but the program's has ", found,
                          ". Build it from fabric.deepspeed().optimizer, or write \"auto\" in the file."));
}

/// Whether some group has this value, or the optimizer has no such option. Groups may differ, as when biases go without
/// weight decay.
bool some_group_has(const optim::Optimizer& optimizer, const Component& defaults, const std::string& name,
                    double wanted) {
  if (!defaults.params.contains(name)) return true;
  return std::ranges::any_of(optimizer.param_groups(), [&](const optim::OptimizerParamGroup& group) {
    const double value = declaration_of(group.options()).value_or(defaults).params[name];
    return std::abs(value - wanted) <= 1e-6 * std::abs(wanted);
  });
}

/// Adam and AdamW differ only in how they decay weights, and "adam_w_mode" says which of them a file's "Adam" is.
bool decays_otherwise(const optim::Optimizer& optimizer, const Component& built, const Component& declared) {
  const auto mode = declared.params.find("adam_w_mode");
  if (in_lower_case(declared.type) != "adam" || mode == declared.params.end()) return false;
  return (mode->second != 0) != (built.type == "adamw") &&
         std::ranges::any_of(optimizer.param_groups(), [&](const optim::OptimizerParamGroup& group) {
           return declaration_of(group.options()).value_or(built).params["weight_decay"] != 0;
         });
}

}  // namespace

std::vector<std::string> check_against_declared(const optim::Optimizer& optimizer, const JobConfig& config) {
  if (!config.deepspeed.optimizer) return {};
  const Component& declared = *config.deepspeed.optimizer;
  const auto built = declaration_of(optimizer.defaults());
  if (!built) return {};
  const std::string type = in_lower_case(declared.type);
  if (type != built->type && (type != "adam" || built->type != "adamw")) {
    contradict("type " + declared.type, "type " + built->type);
  }
  for (const auto& [name, value] : declared.params) {
    if (some_group_has(optimizer, *built, name, value)) continue;
    contradict(concat(name, " = ", value), concat(name, " = ", built->params.at(name)));
  }

  std::vector<std::string> notices;
  for (const auto& [name, value] : config.implied_optimizer_params) {
    if (some_group_has(optimizer, *built, name, value)) continue;
    const std::string key = name.substr(0, name.find('.'));
    notices.push_back(concat("The DeepSpeed file's optimizer gives no ", key, ". DeepSpeed then uses ", name, " = ",
                             value, ", and the program's optimizer has ", built->params.at(name),
                             ". To settle it, write the value or \"", key, "\": \"auto\" in its params."));
  }
  if (decays_otherwise(optimizer, *built, declared)) {
    notices.push_back(
        concat("The program's optimizer decays weights otherwise than the DeepSpeed file's adam_w_mode "
               "says. Build torch::optim::",
               built->type == "adam" ? "AdamW" : "Adam", ", or change adam_w_mode."));
  }
  return notices;
}

}  // namespace heddle
