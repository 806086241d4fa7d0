#include <heddle/fabric.h>

#include "base/describe.h"
#include "base/text.h"
#include "graph/recorder.h"
#include "graph/text.h"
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

void record_log(graph::Recorder& recorder, const Fabric& fabric, std::map<std::string, Metric> metrics,
                std::optional<std::int64_t> step) {
  std::string name = step ? concat("fabric.log at step ", *step) : "fabric.log";
  std::vector<at::Tensor> tensors;
  for (auto& [key, metric] : metrics) {
    name += concat(" \"", key, "\"");
    if (auto* tensor = std::get_if<at::Tensor>(&metric.value)) {
      tensors.push_back(std::exchange(*tensor, {}));
    } else {
      name += " = " + graph::text_of_number(std::get<double>(metric.value));
    }
  }
  const auto run = [fabric, metrics = std::move(metrics), step](graph::Invocation& call) {
    std::map<std::string, Metric> now = metrics;
    auto next = call.arguments.begin();
    for (auto& [key, metric] : now) {
      if (std::holds_alternative<at::Tensor>(metric.value)) metric.value = *next++;
    }
    fabric.log_dict(now, step);
  };
  recorder.call({std::move(name), run}, std::move(tensors));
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
  if (auto* recorder = graph::Recorder::active()) return record_log(*recorder, *this, metrics, step);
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
