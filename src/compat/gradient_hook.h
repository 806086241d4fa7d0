#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function_hook.h>

#include <functional>
#include <memory>

namespace heddle {

/// Calls a function, on autograd's thread, each time a gradient has been added to a leaf tensor's `.grad()`. It works
/// for a tensor that is unfrozen later, too.
///
/// A tensor has one slot for such a hook. One that was there before still runs, first, and gets the slot back when this
/// is destroyed. One that is set later displaces this, which `is_installed` detects.
class GradientHook {
 public:
  GradientHook(at::Tensor tensor, std::function<void()> call);
  ~GradientHook();
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;

  [[nodiscard]] bool is_installed() const;
  /// Calls whatever is in the tensor's slot, as autograd would.
  void fire() const;

 private:
  at::Tensor tensor_;
  std::shared_ptr<std::function<void()>> call_;  // shared with the slot's object, which the program may have kept
};

/// While it lives, the tensor's slot for such a hook is empty. Autograd calls the hook even if there was nothing to
/// add.
class MutedGradientHook {
 public:
  explicit MutedGradientHook(at::Tensor tensor);
  ~MutedGradientHook();
  MutedGradientHook(const MutedGradientHook&) = delete;
  MutedGradientHook& operator=(const MutedGradientHook&) = delete;

 private:
  at::Tensor tensor_;
  std::unique_ptr<torch::autograd::PostAccumulateGradHook> hook_;
};

}  // namespace heddle
