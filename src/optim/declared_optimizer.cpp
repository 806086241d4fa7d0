#include "optim/declared_optimizer.h"

#include <heddle/error.h>

#include <algorithm>
#include <cctype>
#include <cmath>

#include "base/text.h"
#include "optim/stock_optimizers.h"

namespace heddle {
namespace {

namespace optim = torch::optim;
using Component = DeepSpeedConfig::Component;

std::string in_lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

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

}  // namespace

void check_against_declared(const optim::Optimizer& optimizer, const Component& declared) {
  const auto defaults = declaration_of(optimizer.defaults());
  if (!defaults) return;
  const std::string type = in_lower_case(declared.type);
  // DeepSpeed's "Adam" decouples weight decay unless told otherwise.
  if (type != defaults->type && (type != "adam" || defaults->type != "adamw")) {
    contradict("type " + declared.type, "type " + defaults->type);
  }
  for (const auto& entry : declared.params) {
    const auto found = defaults->params.find(entry.first);
    if (found == defaults->params.end()) continue;
    // Groups may differ, as when biases go without weight decay.
    const auto agrees = [&](const optim::OptimizerParamGroup& group) {
      const double value = declaration_of(group.options()).value_or(*defaults).params[entry.first];
      return std::abs(value - entry.second) <= 1e-6 * std::abs(entry.second);
    };
    if (std::ranges::none_of(optimizer.param_groups(), agrees)) {
      contradict(concat(entry.first, " = ", entry.second), concat(entry.first, " = ", found->second));
    }
  }
}

}  // namespace heddle
