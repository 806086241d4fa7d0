#include "precision/loss_scaler.h"

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <heddle/error.h>

#include <algorithm>
#include <map>
#include <utility>

#include "compat/gradient_transform.h"

namespace heddle {
namespace {

constexpr double kLargestScale = 0x1p60;  // reached only if gradients stay zero
constexpr int kMostOverflowsAtAFixedScale = 100;

}  // namespace

LossScaler::LossScaler(LossScaling rules, c10::Device device) : rules_(rules), device_(device) {
  const c10::InferenceMode writable_anywhere(false);
  const auto scalar = [&](c10::ScalarType dtype) { return at::empty({}, at::device(device).dtype(dtype)); };
  scale_ = scalar(at::kFloat);
  tolerated_ = scalar(at::kInt);
  clean_steps_ = scalar(at::kInt);
  overflows_in_a_row_ = scalar(at::kInt);
  overflowed_ = scalar(at::kBool);
  restore({rules.initial, rules.hysteresis - 1});
}

LossScaler::Progress LossScaler::progress() const {
  Progress progress{scale_.item<double>(), tolerated_.item<int>(), clean_steps_.item<int>(),
                    overflows_in_a_row_.item<int>()};
  if (has_noted_ && (stepped_ || overflowed_.item<bool>())) progress.overflowed = overflowed_.item<bool>();
  return progress;
}

void LossScaler::restore(const Progress& progress) {
  scale_.fill_(progress.scale);
  tolerated_.fill_(std::min(progress.tolerated, rules_.hysteresis - 1));
  clean_steps_.fill_(progress.clean_steps);
  overflows_in_a_row_.fill_(progress.overflows_in_a_row);
  overflowed_.fill_(progress.overflowed.value_or(false));
  has_noted_ = stepped_ = progress.overflowed.has_value();
  scale_exhausted_.reset();
}

void LossScaler::backward(const at::Tensor& loss, std::span<const at::Tensor> parameters,
                          c10::function_ref<void(const at::Tensor&)> run) const {
  const auto unscale = [inverse = scale_.reciprocal()](const at::Tensor& scaled) {
    // fp16 itself cannot hold the inverse.
    const at::Tensor wide = scaled.to(c10::promoteTypes(scaled.scalar_type(), at::kFloat));
    return (wide * inverse.to(scaled.device())).to(scaled.scalar_type());
  };
  std::map<NodePointer, GradientTransform> transforms;
  const auto unscale_at = [&](const NodePointer& node) { transforms.try_emplace(node, node, unscale); };
  for (const GraphLeaf& leaf : leaves_of(loss)) unscale_at(leaf.accumulator);
  for (const at::Tensor& parameter : parameters) {
    if (parameter.requires_grad()) unscale_at(accumulator_of(parameter));
  }
  run(scale_.to(loss.options()).reshape(loss.sizes()));
}

void LossScaler::note_step(const at::Tensor& overflowed) {
  note_discarded(overflowed);
  stepped_ = true;
  if (!scale_exhausted_) {
    scale_exhausted_.emplace(overflowed_ & (rules_.dynamic ? (scale_ <= rules_.minimum) & (tolerated_ <= 0)
                                                           : overflows_in_a_row_ >= kMostOverflowsAtAFixedScale));
  }
  if (!has_streams(device_) && std::exchange(scale_exhausted_, std::nullopt)->value() != 0) throw_exhausted();
}

bool LossScaler::is_known_to_be_exhausted() {
  return scale_exhausted_ && scale_exhausted_->has_arrived() &&
         std::exchange(scale_exhausted_, std::nullopt)->value() != 0;
}

void LossScaler::throw_exhausted() {
  throw Error(
      "[step] Gradients are infinite or NaN even at the smallest loss scale, so no step can be taken. The loss is "
      "probably not finite: check the data and the learning rate, or use \"bf16-mixed\", which has fp32's range.");
}

void LossScaler::note_discarded(const at::Tensor& overflowed) {
  const at::Tensor here = upload(overflowed, device_);
  std::exchange(has_noted_, true) ? overflowed_.bitwise_or_(here) : overflowed_.copy_(here);
}

void LossScaler::update_scale() {
  if (!std::exchange(has_noted_, false)) return;
  const at::Tensor& overflowed = overflowed_;
  const bool stepped = std::exchange(stepped_, false);
  if (!rules_.dynamic) {
    overflows_in_a_row_.copy_(stepped ? (overflows_in_a_row_ + 1) * overflowed : overflows_in_a_row_ + overflowed);
    return;
  }
  clean_steps_.add_(stepped ? 1 : 0).masked_fill_(overflowed, 0);
  const at::Tensor grows = clean_steps_ >= rules_.window;
  at::Tensor shrinks = overflowed;
  if (rules_.hysteresis > 1) {
    shrinks = overflowed & (tolerated_ <= 0);
    tolerated_.sub_((overflowed & ~shrinks).to(at::kInt)).masked_fill_(grows, rules_.hysteresis - 1);
  }
  clean_steps_.masked_fill_(grows, 0);
  scale_.copy_(at::where(shrinks, (scale_ / 2).clamp_min_(rules_.minimum),
                         at::where(grows, (scale_ * 2).clamp_max_(kLargestScale), scale_)));
}

at::Tensor find_non_finite(std::span<const at::Tensor> gradients, c10::Device device) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> values;
  for (const at::Tensor& gradient : gradients) {
    const at::Tensor dense = gradient.is_sparse() ? gradient._values() : gradient;
    values.push_back(dense.is_complex() ? at::view_as_real(dense) : dense);
    if (dense.is_cuda() && dense.scalar_type() == at::kBFloat16) values.back() = dense.to(at::kFloat);  // no kernel
    // MPS's kernel ignores strides.
    if (dense.is_mps() && !dense.is_non_overlapping_and_dense()) values.back() = values.back().contiguous();
  }
  const auto options = at::TensorOptions(at::kFloat).device(device);
  at::Tensor found = at::zeros({}, options);
  if (!values.empty()) at::_amp_foreach_non_finite_check_and_unscale_(values, found, at::ones({}, options));
  return found;
}

}  // namespace heddle
