#include "compat/gradient_transform.h"

#include <memory>
#include <utility>

namespace heddle {
namespace {

struct TransformingHook final : torch::autograd::FunctionPreHook {
  torch::autograd::variable_list operator()(const torch::autograd::variable_list& gradients) override {
    return {gradients[0].defined() ? transform(gradients[0]) : gradients[0]};
  }

  std::function<at::Tensor(const at::Tensor&)> transform;
};

}  // namespace

GradientTransform::GradientTransform(NodePointer accumulator, std::function<at::Tensor(const at::Tensor&)> transform)
    : accumulator_(std::move(accumulator)) {
  auto hook = std::make_unique<TransformingHook>();
  hook->transform = std::move(transform);
  hook_ = hook.get();
  accumulator_->add_pre_hook(std::move(hook));
}

GradientTransform::~GradientTransform() {
  std::erase_if(accumulator_->pre_hooks(), [&](const auto& hook) { return hook.get() == hook_; });
}

}  // namespace heddle
