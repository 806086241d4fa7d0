#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace heddle::graph {

/// How a tensor lies in memory.
struct Layout {
  c10::ScalarType dtype;
  c10::DimVector sizes;
  c10::DimVector strides;
  /// In bytes, from an origin that its user chooses.
  std::int64_t offset = 0;
  bool is_conjugate = false;
  bool is_negated = false;

  /// With `origin` in bytes from the start of its storage.
  static Layout of(const at::Tensor& tensor, std::int64_t origin);
  [[nodiscard]] at::Tensor tensor_on(c10::Storage storage, std::int64_t origin) const;

  /// Whether the tensor has this dtype and these sizes.
  [[nodiscard]] bool has_shape_of(const at::Tensor& tensor) const;
  /// Whether it also has its elements in the same places, from its first on.
  [[nodiscard]] bool fits(const at::Tensor& tensor) const;
  /// From its first element to the end of its last.
  [[nodiscard]] std::int64_t bytes() const;

  bool operator==(const Layout&) const = default;
};

/// Where a tensor's first element is, in bytes from the start of its storage.
inline std::int64_t origin_of(const at::Tensor& tensor) { return tensor.storage_offset() * tensor.element_size(); }

/// A copy with the same strides, even if they overlap, of which autograd knows nothing.
at::Tensor exact_copy(const at::Tensor& tensor);

}  // namespace heddle::graph
