#pragma once

#include <ATen/ops/zeros.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <memory>

namespace heddle {

/// Adam's count of steps for one parameter, where only the device knows whether a step was skipped. The count on the
/// host then includes skipped steps, until `settle_step_counts`. This decides nothing: the fused step adds `1 - skip`.
struct DeviceStepCount {
  explicit DeviceStepCount(c10::Device device) : on_device(at::zeros({}, at::device(device).dtype(at::kFloat))) {}
  virtual ~DeviceStepCount() = default;
  virtual std::int64_t& on_host() = 0;

  /// Only ever updated in place, so that a recorded step can keep its address.
  const at::Tensor on_device;
  /// The host's count after the last step. If it differs now, a load or the program has set it, and the device follows.
  std::int64_t last_on_host = -1;
};

template <class State>
struct WithDeviceStepCount final : State, DeviceStepCount {
  WithDeviceStepCount(const State& state, c10::Device device) : State(state), DeviceStepCount(device) {}
  std::int64_t& on_host() override { return this->step(); }
};

/// Counts one more step on the host, and returns the count on the device, which does not include that step yet.
template <class State>
const at::Tensor& count_attempt(std::unique_ptr<torch::optim::OptimizerParamState>& entry, c10::Device device) {
  if (dynamic_cast<DeviceStepCount*>(entry.get()) == nullptr)
    entry = std::make_unique<WithDeviceStepCount<State>>(static_cast<State&>(*entry), device);
  auto& state = static_cast<WithDeviceStepCount<State>&>(*entry);
  if (state.last_on_host != state.step()) state.on_device.fill_(state.step());
  state.last_on_host = ++state.step();
  return state.on_device;
}

/// Takes the skipped steps out of the host's counts. It waits for the device.
inline void settle_step_counts(const torch::optim::Optimizer& optimizer) {
  constexpr double kLargestExact = 1 << 24;  // a float stops counting here, long after bias correction has faded
  for (const auto& entry : optimizer.state()) {
    auto* count = dynamic_cast<DeviceStepCount*>(entry.second.get());
    if (count == nullptr || count->last_on_host != count->on_host()) continue;
    if (const auto steps = count->on_device.item<double>(); steps < kLargestExact)
      count->on_host() = static_cast<std::int64_t>(steps);
    count->last_on_host = -1;
  }
}

}  // namespace heddle
