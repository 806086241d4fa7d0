#pragma once

#include <heddle/reduce.h>

#include <optional>
#include <span>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/parcel.h"

namespace heddle {

/// A backend, and the device whose memory it works in. Tensors that are elsewhere travel through a copy.
struct Route {
  c10d::Backend& backend;
  c10::Device device;
  /// What fp32 values are rounded to on the way, if the backend does not see to that itself.
  std::optional<c10::ScalarType> rounding = {};

  void broadcast(const at::Tensor& tensor, int source) const;

  /// Each sends one message, of one dtype. Only a device's backend takes more than one tensor.
  void all_reduce(std::span<const at::Tensor> tensors, Reduce op) const;
  void reduce_scatter(std::span<const Parcel> parcels, Reduce op) const;
  void all_gather(std::span<const Parcel> parcels) const;
};

}  // namespace heddle
