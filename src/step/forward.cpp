#include <ATen/autocast_mode.h>
#include <heddle/detail/forward.h>

#include "compat/dispatch.h"
#include "device/memory.h"
#include "device/timeline.h"
#include "parallel/sync_batch_norm.h"
#include "precision/convert.h"
#include "precision/default_dtype.h"
#include "step/runtime.h"

namespace heddle::detail {

ForwardScope::ForwardScope(const Runtime& runtime)
    : runtime_(runtime),
      timed_(runtime.profile ? std::make_shared<TimedPhase>(Phase::kForward) : nullptr),
      autocast_(runtime.device.type(), runtime.policy.autocast),
      was_in_forward_(c10::impl::tls_is_dispatch_key_included(kForwardKey)),
      previous_default_dtype_(exchange_thread_default_dtype(runtime.policy.weights)),
      previous_batch_norm_group_(exchange_batch_norm_group(runtime.mesh.statistics)) {
  // Weights do not change during one call, so a weight that is used often need be cast only once.
  if (runtime.policy.autocast) at::autocast::set_autocast_cache_enabled(true);
  if (Residency* residency = runtime.models.residency()) residency->enter_pass();
}

ForwardScope::~ForwardScope() {
  if (Residency* residency = runtime_.models.residency()) residency->leave_pass();
  if (runtime_.policy.autocast) at::autocast::clear_cache();
  exchange_thread_default_dtype(previous_default_dtype_);
  exchange_batch_norm_group(std::move(previous_batch_norm_group_));
  c10::impl::tls_set_dispatch_key_included(kForwardKey, was_in_forward_);
}

void ForwardScope::explain(c10::Error& error) const { explain_if_out_of_memory(error, runtime_.device); }

bool ForwardScope::casts_inputs() const { return runtime_.policy.weights.has_value(); }

at::Tensor ForwardScope::cast_input(const at::Tensor& input) const {
  return cast_floating(input, runtime_.policy.weights);
}

at::Tensor ForwardScope::cast_output(const at::Tensor& output) const {
  return cast_floating(output, runtime_.policy.outputs);
}

namespace {

std::int64_t version_of(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
}

}  // namespace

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
