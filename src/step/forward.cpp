#include <heddle/detail/forward.h>

#include "compat/dispatch_keys.h"
#include "compat/tensor.h"
#include "device/memory.h"
#include "device/timeline.h"
#include "parallel/sync_batch_norm.h"
#include "precision/convert.h"
#include "precision/default_dtype.h"
#include "precision/weight_casts.h"
#include "step/runtime.h"

namespace heddle::detail {
namespace {

std::shared_ptr<Group> statistics_group_of(const Runtime& job) {
  return job.config.syncs_batch_norm && job.mesh.data->size() > 1 ? job.mesh.data : nullptr;
}

bool forward_communicates(const Runtime& job) {
  return job.models.residency() != nullptr || job.mesh.tensor->size() > 1 || statistics_group_of(job);
}

}  // namespace

ForwardScope::ForwardScope(const Runtime& runtime)
    : runtime_(runtime),
      timed_(runtime.profile ? std::make_shared<TimedPhase>(runtime.timeline(), Phase::kForward) : nullptr),
      gated_(forward_communicates(runtime) ? std::make_shared<ThreadGate::Forward>(*runtime.mesh.world->gate())
                                           : nullptr),
      warning_filter_(runtime.filter_warnings()),
      autocast_(runtime.device.type(), runtime.policy.autocast),
      was_in_forward_(thread_has_key(kForwardKey)),
      previous_default_dtype_(exchange_thread_default_dtype(runtime.policy.weights)),
      previous_batch_norm_group_(exchange_batch_norm_group(statistics_group_of(runtime))) {
  if (Residency* residency = runtime.models.residency()) residency->enter_pass(at::GradMode::is_enabled());
  // Weights do not change during one call, so a weight that is used often need be cast only once.
  if (runtime.policy.autocast) begin_reusing_weight_casts();
}

ForwardScope::~ForwardScope() {
  if (Residency* residency = runtime_.models.residency()) residency->leave_pass();
  if (runtime_.policy.autocast) end_reusing_weight_casts();
  exchange_thread_default_dtype(previous_default_dtype_);
  exchange_batch_norm_group(std::move(previous_batch_norm_group_));
  set_thread_key(kForwardKey, was_in_forward_);
}

void ForwardScope::finish() const {
  if (Residency* residency = runtime_.models.residency()) residency->require_no_stray_reads();
}

void ForwardScope::explain(c10::Error& error) const { explain_if_out_of_memory(error, runtime_.device); }

bool ForwardScope::casts_inputs() const { return runtime_.policy.weights.has_value(); }

at::Tensor ForwardScope::cast_input(const at::Tensor& input) const {
  return cast_floating(input, runtime_.policy.weights);
}

at::Tensor ForwardScope::cast_output(const at::Tensor& output) const {
  return cast_floating(output, runtime_.policy.outputs);
}

CastReference::CastReference(const ForwardScope& scope, at::Tensor& input)
    : input_(input),
      cast_(input.defined() ? scope.cast_input(input) : input),
      lent_(cast_),
      version_(version_of(cast_)) {}

CastReference::~CastReference() noexcept(false) {
  if (std::uncaught_exceptions() > 0) return;
  // An inference tensor has no version to tell by.
  const bool written =
      version_of(cast_) != version_ ||
      (cast_.defined() && !cast_.is_same(input_) && cast_.is_inference() && !cast_.equal(input_.to(cast_.dtype())));
  if (written && !cast_.is_same(input_)) input_.copy_(cast_);
  if (!lent_.is_same(cast_)) input_ = lent_;
}

}  // namespace heddle::detail
