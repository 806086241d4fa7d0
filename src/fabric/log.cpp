#include <heddle/fabric.h>

#include "base/describe.h"
#include "base/text.h"
#include "graph/recorder.h"
#include "graph/text.h"
#include "logging/media.h"
#include "logging/progress_bar.h"
#include "step/runtime.h"

namespace heddle {
namespace {

// The checks are made on every rank, so that a mistake does not depend on the rank that makes it.

void require_name(Journal& journal, const std::string& name, const char* kind) {
  if (name.empty()) throw UsageError(concat("[log] Every ", kind, " needs a name."));
  if (name == "step")
    throw UsageError("[log] The name \"step\" is taken by the step itself. Pass it as the last argument.");
  journal.require_one_kind(name, kind);
}

void require_one_number(const std::string& name, const Metric& metric) {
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

/// Has rank 0 log what `convert` makes of `tensor`: now, or at each call of the plan that is being recorded.
void log_converted(const std::shared_ptr<detail::Runtime>& job, const std::string& name, const char* kind,
                   const at::Tensor& tensor, std::optional<std::int64_t> step,
                   const std::function<ConvertedMedia(const at::Tensor&)>& convert, const std::string& captured = {}) {
  require_name(job->journal, name, kind);
  const auto log = [=](const at::Tensor& now) {
    if (job->placement.rank == 0) job->journal.log_media(name, convert(now), step.value_or(job->steps));
  };
  graph::Recorder* recorder = graph::Recorder::active();
  if (recorder == nullptr) return log(tensor);
  recorder->call({concat("fabric.log_", kind, step ? concat(" at step ", *step) : "", " \"", name, "\"", captured),
                  [log](graph::Invocation& call) { log(call.arguments[0]); }},
                 {tensor});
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
  for (const auto& [name, metric] : metrics) {
    require_one_number(name, metric);
    require_name(runtime_->journal, name, "metric");
  }
  if (auto* recorder = graph::Recorder::active()) return record_log(*recorder, *this, metrics, step);
  if (is_global_zero()) runtime_->journal.log(metrics, step.value_or(runtime_->steps));
}

void Fabric::log_image(const std::string& name, const torch::Tensor& image, std::optional<std::int64_t> step) const {
  require_image(name, image);
  log_converted(runtime_, name, "image", image, step, image_of);
}

void Fabric::log_histogram(const std::string& name, const torch::Tensor& values,
                           std::optional<std::int64_t> step) const {
  require_histogram_values(name, values);
  log_converted(runtime_, name, "histogram", values, step, histogram_of);
}

void Fabric::log_text(const std::string& name, const std::string& text, std::optional<std::int64_t> step) const {
  require_short_text(name, text);
  const auto convert = [text](const at::Tensor& /*none*/) { return ConvertedMedia{{text}}; };
  log_converted(runtime_, name, "text", {}, step, convert, " = " + text);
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
