#include <heddle/fabric.h>

#include "base/describe.h"
#include "base/text.h"
#include "logging/progress_bar.h"
#include "step/runtime.h"

namespace heddle {
namespace {

/// On every rank, so that a mistake does not depend on the rank that makes it.
void require_loggable(const std::string& name, const Metric& metric) {
  if (name.empty()) throw UsageError("[log] A metric needs a name.");
  if (name == "step")
    throw UsageError("[log] The name \"step\" is taken by the step itself. Pass it as the last argument.");
  const auto* tensor = std::get_if<at::Tensor>(&metric.value);
  if (tensor != nullptr && (!tensor->defined() || tensor->numel() != 1 || tensor->is_complex())) {
    throw UsageError(concat("[log] \"", name, "\" must be one real number, but it is ",
                            tensor->defined() ? describe(*tensor) : "undefined",
                            ". Reduce it first, as in value.mean()."));
  }
}

}  // namespace

void Fabric::add_logger(std::shared_ptr<Logger> logger) {
  if (!logger) throw UsageError("[add_logger] The logger is null.");
  if (is_global_zero()) runtime_->journal.add(std::move(logger));
}

void Fabric::log(const std::string& name, const Metric& value, std::optional<std::int64_t> step) const {
  log_dict({{name, value}}, step);
}

void Fabric::log_dict(const std::map<std::string, Metric>& metrics, std::optional<std::int64_t> step) const {
  for (const auto& [name, metric] : metrics) require_loggable(name, metric);
  if (is_global_zero()) runtime_->journal.log(metrics, step.value_or(runtime_->steps));
}

void Fabric::log_hyperparams(const std::map<std::string, Hyperparam>& values) const {
  if (is_global_zero()) runtime_->journal.log_hyperparams(values);
}

std::shared_ptr<detail::ProgressBar> detail::start_progress(const std::shared_ptr<Runtime>& runtime, std::string label,
                                                            Extent extent) {
  if (runtime->placement.rank != 0) return nullptr;
  return std::make_shared<ProgressBar>(std::shared_ptr<const Journal>(runtime, &runtime->journal), std::move(label),
                                       extent);
}

}  // namespace heddle
