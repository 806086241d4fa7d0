#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <unordered_set>

/// A tensor's identity, its version counter, and ways to make one that skip the dispatcher.
namespace heddle {

/// The same for all handles to one tensor, and different for its views. Optimizers key their state by it.
using TensorId = c10::TensorImpl*;
using TensorSet = std::unordered_set<TensorId>;
inline TensorId identity_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

/// The number of in-place changes, by which autograd notices that a tensor it saved is stale. Inference tensors have 0.
inline std::uint32_t version_of(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
}

/// Records a change that was made through raw memory, or by a kernel that does not record its own.
inline void bump_version(const at::Tensor& tensor) { identity_of(tensor)->bump_version(); }

/// From now on a change to `source` counts as a change to `tensor`, as if that were its view.
inline void share_version(const at::Tensor& tensor, const at::Tensor& source) {
  identity_of(tensor)->set_version_counter(identity_of(source)->version_counter());
}

/// Notices in-place changes to a tensor without keeping its memory alive.
class VersionWatch {
 public:
  explicit VersionWatch(const at::Tensor& tensor)
      : counter_(identity_of(tensor)->version_counter()), seen_(counter_.current_version()) {}
  [[nodiscard]] bool has_changed() const { return counter_.current_version() != seen_; }

 private:
  c10::VariableVersion counter_;
  std::uint32_t seen_;
};

/// Refers to a tensor without keeping it alive.
class WeakTensor {
 public:
  explicit WeakTensor(const at::Tensor& tensor) : pointer_(tensor.getIntrusivePtr()) {}
  /// Undefined once the tensor is gone.
  [[nodiscard]] at::Tensor lock() const { return at::Tensor(pointer_.lock()); }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> pointer_;
};

/// `at::empty` on the CPU without a dispatch, which would be a large part of a small kernel's time.
at::Tensor empty_on_cpu(c10::IntArrayRef sizes, c10::ScalarType dtype);

}  // namespace heddle
