#include "compat/gradient_hook.h"

#include <torch/csrc/autograd/variable.h>

#include <utility>

namespace heddle {
namespace {

using torch::autograd::PostAccumulateGradHook;

struct ChainedHook final : PostAccumulateGradHook {
  void operator()(const at::Tensor& tensor) override {
    if (previous) (*previous)(tensor);
    if (*call) (*call)();
  }

  std::shared_ptr<std::function<void()>> call;
  std::unique_ptr<PostAccumulateGradHook> previous;
};

std::unique_ptr<PostAccumulateGradHook>& hook_slot_of(const at::Tensor& tensor) {
  return torch::autograd::impl::materialize_autograd_meta(tensor)->post_acc_grad_hooks_;
}

}  // namespace

GradientHook::GradientHook(at::Tensor tensor, std::function<void()> call)
    : tensor_(std::move(tensor)), call_(std::make_shared<std::function<void()>>(std::move(call))) {
  auto hook = std::make_unique<ChainedHook>();
  hook->call = call_;
  hook->previous = std::move(hook_slot_of(tensor_));
  hook_slot_of(tensor_) = std::move(hook);
}

GradientHook::~GradientHook() {
  *call_ = nullptr;
  if (!is_installed()) return;
  auto& slot = hook_slot_of(tensor_);
  slot = std::exchange(static_cast<ChainedHook&>(*slot).previous, nullptr);
}

void GradientHook::fire() const {
  if (const auto& hook = hook_slot_of(tensor_)) (*hook)(tensor_);
}

bool GradientHook::is_installed() const {
  const auto* hook = dynamic_cast<const ChainedHook*>(hook_slot_of(tensor_).get());
  return hook != nullptr && hook->call == call_;
}

MutedGradientHook::MutedGradientHook(at::Tensor tensor)
    : tensor_(std::move(tensor)), hook_(std::move(hook_slot_of(tensor_))) {}

MutedGradientHook::~MutedGradientHook() { hook_slot_of(tensor_) = std::move(hook_); }

}  // namespace heddle
