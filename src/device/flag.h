#pragma once

#include <ATen/core/Tensor.h>

namespace heddle {

/// A bool that the host knows, or else that only the device does. Its tensor is updated in place.
class DeviceFlag {
 public:
  explicit DeviceFlag(c10::Device device);

  /// Takes a scalar, on any device, that is not 0 for true.
  void raise_if(const at::Tensor& condition);
  void raise() { on_host_ = true; }
  void lower();
  /// Leaves it raised only where `condition`, a bool scalar, holds.
  void keep_if(const at::Tensor& condition);
  void copy_from(const DeviceFlag& other);

  [[nodiscard]] bool may_be_raised() const { return on_host_ || asks_device_; }
  [[nodiscard]] bool is_known_to_be_raised() const { return on_host_; }
  /// A float scalar of 0 or 1. Undefined if the host knows the answer.
  [[nodiscard]] at::Tensor on_device() const { return asks_device_ && !on_host_ ? on_device_ : at::Tensor(); }
  [[nodiscard]] at::Tensor as_bool_tensor() const;
  /// Waits for the device, if it must.
  bool read();

 private:
  bool on_host_ = false;
  bool asks_device_ = false;
  at::Tensor on_device_;  // undefined on a device without streams
};

}  // namespace heddle
