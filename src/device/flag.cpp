#include "device/flag.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <utility>

#include "device/stream.h"

namespace heddle {

DeviceFlag::DeviceFlag(c10::Device device) {
  const c10::InferenceMode writable_anywhere(false);
  if (has_streams(device)) on_device_ = at::zeros({}, at::device(device).dtype(at::kFloat));
}

void DeviceFlag::raise_if(const at::Tensor& condition) {
  if (!has_streams(condition.device())) {
    on_host_ = on_host_ || condition.item<bool>();
  } else if (std::exchange(asks_device_, true)) {
    on_device_.masked_fill_(condition != 0, 1);
  } else {
    on_device_.copy_(condition != 0);
  }
}

void DeviceFlag::lower() { on_host_ = asks_device_ = false; }

void DeviceFlag::keep_if(const at::Tensor& condition) {
  if (!has_streams(condition.device())) {
    if (!condition.item<bool>()) lower();
  } else if (on_host_) {
    lower();
    raise_if(condition);
  } else if (asks_device_) {
    on_device_.masked_fill_(~condition, 0);
  }
}

void DeviceFlag::copy_from(const DeviceFlag& other) {
  on_host_ = other.on_host_;
  asks_device_ = other.asks_device_;
  if (asks_device_) on_device_.copy_(other.on_device_);
}

at::Tensor DeviceFlag::as_bool_tensor() const {
  return on_device().defined() ? on_device_ != 0 : at::scalar_tensor(on_host_, at::kBool);
}

bool DeviceFlag::read() {
  if (on_device().defined()) on_host_ = on_device_.item<bool>();
  asks_device_ = false;
  return on_host_;
}

}  // namespace heddle
