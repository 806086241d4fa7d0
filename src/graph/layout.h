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
  static Layout contiguous(c10::ScalarType dtype, c10::IntArrayRef sizes);
  [[nodiscard]] at::Tensor tensor_on(c10::Storage storage, std::int64_t origin) const;

  /// Whether the tensor has this dtype and these sizes.
  [[nodiscard]] bool has_shape_of(const at::Tensor& tensor) const;
  /// Whether it also has its elements in the same places, from its first on.
  [[nodiscard]] bool fits(const at::Tensor& tensor) const;
  /// From its first element to the end of its last.
  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] std::int64_t elements() const;

  // These ignore dimensions of size 1.
  /// By falling stride.
  [[nodiscard]] c10::DimVector outermost_first() const;
  [[nodiscard]] bool is_dense() const;
  [[nodiscard]] bool is_contiguous() const;
  [[nodiscard]] bool is_channels_last() const;
  [[nodiscard]] bool overlaps_itself() const;
  // And these take both offsets to have one origin.
  [[nodiscard]] bool has_places_of(const Layout& other) const;
  [[nodiscard]] bool may_overlap(const Layout& other) const;

  /// Of new memory, with the second dimension innermost.
  [[nodiscard]] Layout channels_last() const;
  /// Of a matrix.
  [[nodiscard]] Layout transposed() const;
  [[nodiscard]] Layout narrowed(std::size_t dim, std::int64_t start, std::int64_t length) const;
  /// With stride 0 in every dimension of size 1, so that equal arrays compare equal.
  [[nodiscard]] Layout broadcast_to(c10::IntArrayRef wanted) const;

  bool operator==(const Layout&) const = default;
};

/// Where a tensor's first element is, in bytes from the start of its storage.
inline std::int64_t origin_of(const at::Tensor& tensor) { return tensor.storage_offset() * tensor.element_size(); }

/// A copy with the same strides, even if they overlap, of which autograd knows nothing.
at::Tensor exact_copy(const at::Tensor& tensor);

}  // namespace heddle::graph
