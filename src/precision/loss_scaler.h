#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>

#include "config/loss_scaling.h"
#include "device/copy.h"

namespace heddle {

/// Dynamic loss scaling, which keeps small fp16 gradients from flushing to zero. The scale is taken out again as each
/// gradient reaches its tensor, so `.grad()` never holds a scaled value and accumulation survives a change of scale.
/// Its state is in tensors on the device, updated in place, so the host never waits to learn of an overflow.
class LossScaler {
 public:
  /// All that a checkpoint needs of it.
  struct Progress {
    double scale;
    int tolerated;  // overflows that will leave the scale alone
    int clean_steps = 0;
    int overflows_in_a_row = 0;
    std::optional<bool> overflowed = {};  // empty until an optimizer steps
  };

  LossScaler(LossScaling rules, c10::Device device);

  /// Waits for the device.
  [[nodiscard]] Progress progress() const;
  void restore(const Progress& progress);

  /// Has `run` start a backward pass from the gradient that it is given, the scale. `parameters` adds the leaves that a
  /// nested pass might reach.
  void backward(const at::Tensor& loss, std::span<const at::Tensor> parameters,
                c10::function_ref<void(const at::Tensor&)> run) const;

  /// Notes an optimizer's step, with a bool scalar. On the CPU it throws if overflows have no prospect of ending.
  void note_step(const at::Tensor& overflowed);
  /// Whether the device has reported an overflow at the smallest scale. Ranks may see that report in different steps.
  [[nodiscard]] bool is_known_to_be_exhausted();
  [[noreturn]] static void throw_exhausted();
  /// As `note_step`, for gradients that were thrown away without a step.
  void note_discarded(const at::Tensor& overflowed);
  /// Before a backward pass: follows the steps since the last one, once however many optimizers took them.
  void update_scale();

 private:
  LossScaling rules_;
  c10::Device device_;
  at::Tensor scale_;
  at::Tensor tolerated_;
  at::Tensor clean_steps_;
  at::Tensor overflows_in_a_row_;
  at::Tensor overflowed_;
  bool has_noted_ = false;  // anything that the scale has yet to follow
  bool stepped_ = false;
  std::optional<Readback> scale_exhausted_;
};

/// A float scalar on `device`: 1 if any of `gradients` holds an infinity or a NaN, else 0.
at::Tensor find_non_finite(std::span<const at::Tensor> gradients, c10::Device device);

}  // namespace heddle
