#include "precision/weight_casts.h"

#include <ATen/autocast_mode.h>

#include <mutex>
#include <unordered_map>

#include "compat/dispatch.h"
#include "compat/operators.h"
#include "compat/tensor.h"

namespace heddle {
namespace {

struct WeightCast {
  /// Held so that no other tensor takes its identity.
  at::Tensor weight;
  at::Tensor cast;
  std::uint32_t weight_version = version_of(weight);
  std::uint32_t cast_version = version_of(cast);
  bool with_gradients = at::GradMode::is_enabled();

  [[nodiscard]] bool serves(c10::ScalarType dtype) const {
    return cast.scalar_type() == dtype && with_gradients == at::GradMode::is_enabled() &&
           weight_version == version_of(weight) && cast_version == version_of(cast);
  }
};

thread_local int passes_that_reuse_casts = 0;
thread_local std::unordered_map<TensorId, WeightCast> weight_casts;

/// Takes the arguments of `to`. Autocast turns itself off while it casts, which tells its calls from the model's own.
bool is_autocast_of_weight(std::span<const c10::IValue> arguments) {
  const at::Tensor& tensor = arguments[0].toTensor();
  if (!tensor.defined() || !tensor.requires_grad() || !tensor.is_leaf() || tensor.is_view()) return false;
  const c10::DeviceType device = tensor.device().type();
  return tensor.scalar_type() == at::kFloat && !arguments[3].toBool() && arguments[4].isNone() &&
         at::autocast::is_autocast_available(device) && !at::autocast::is_autocast_enabled(device) &&
         arguments[1].toScalarType() == at::autocast::get_autocast_dtype(device);
}

void cast_weight_once(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, stack);
  if (passes_that_reuse_casts == 0 || !is_autocast_of_weight(arguments))
    return redispatch_below(kForwardKey, op, keys, stack);
  const at::Tensor weight = arguments[0].toTensor();
  const auto known = weight_casts.find(identity_of(weight));
  if (known != weight_casts.end() && known->second.serves(arguments[1].toScalarType()))
    return return_from(op, stack, known->second.cast);
  redispatch_below(kForwardKey, op, keys, stack);
  weight_casts.insert_or_assign(identity_of(weight), WeightCast{weight, stack->back().toTensor()});
}

}  // namespace

void begin_reusing_weight_casts() {
  static std::once_flag registered;
  std::call_once(registered, [] { intercept_operators<&cast_weight_once>(kForwardKey, is_to_dtype); });
  set_thread_key(kForwardKey, true);
  ++passes_that_reuse_casts;
}

void end_reusing_weight_casts() {
  --passes_that_reuse_casts;
  forget_weight_casts();
}

void forget_weight_casts() {
  weight_casts.clear();
  if (at::autocast::is_autocast_cache_enabled()) at::autocast::clear_cache();
}

}  // namespace heddle
