#pragma once

#include <heddle/reduce.h>

#include <optional>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace heddle {

/// A backend, and the device whose memory it works in. Tensors that are elsewhere travel through a copy.
struct Route {
  c10d::Backend& backend;
  c10::Device device;
  /// What fp32 values are rounded to on the way, if the backend does not see to that itself.
  std::optional<c10::ScalarType> rounding = {};

  void all_reduce(const at::Tensor& tensor, Reduce op) const;
  void reduce_scatter(const at::Tensor& own, const at::Tensor& all, Reduce op) const;
  void all_gather(const at::Tensor& all, const at::Tensor& own) const;
  void broadcast(const at::Tensor& tensor, int source) const;
};

}  // namespace heddle
