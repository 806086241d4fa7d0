#pragma once

#include "device/stream.h"

/// Copies between host and device for which the host does not wait, as they go through pinned memory.
namespace heddle {

/// Whether `upload` would copy `tensor` without waiting.
bool can_upload(const at::Tensor& tensor, c10::Device device);
/// `tensor.to(device)`, on the current stream. The source may be changed as soon as this returns.
at::Tensor upload(const at::Tensor& tensor, c10::Device device);

/// A number on its way to the host.
class Readback {
 public:
  explicit Readback(const at::Tensor& number);

  [[nodiscard]] bool has_arrived() const { return arrival_.has_passed(); }
  /// Waits for it.
  [[nodiscard]] double value() const;

 private:
  at::Tensor on_host_;
  Event arrival_;
};

}  // namespace heddle
