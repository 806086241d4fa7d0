#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "parallel/parameter.h"

namespace heddle {

/// A storage that usually has no memory, under full-shape tensors whose values are spread over the ranks.
///
/// Its tensors carry a dispatch key, and their views inherit it. So every operator that uses one comes here first, on
/// any thread, in forward and in backward, and operators on other tensors pay nothing. Code that bypasses the
/// dispatcher while there is no memory gets an exception, unless the storage has a decoy.
class MarkedStorage {
 public:
  MarkedStorage(const MarkedStorage&) = delete;
  MarkedStorage& operator=(const MarkedStorage&) = delete;

  /// A new tensor on this storage.
  [[nodiscard]] at::Tensor tensor(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::int64_t offset) const;
  [[nodiscard]] at::Tensor tensor(const Parameter& parameter) const {
    return tensor(parameter.sizes, parameter.strides, parameter.offset);
  }
  [[nodiscard]] bool holds(const at::Tensor& tensor) const;

  /// Before an operator reads or writes `tensor`. Provides the memory until `end_use`, or throws.
  virtual void begin_use(const at::Tensor& tensor, bool writes) = 0;
  virtual void end_use() {}
  /// Provides the memory until the pass ends, or throws.
  virtual void keep(const at::Tensor& tensor) { begin_use(tensor, /*writes=*/false); }
  /// Called while the storage is watched, just before the program gets a mutable pointer into it.
  virtual void on_address_taken() {}
  /// May carry out `tensor.zero_()` itself.
  virtual bool zero(const at::Tensor& /*tensor*/) { return false; }
  /// A storage with the same values in `dtype`, which autocast may use in place of a copy; or null.
  virtual MarkedStorage* cast_to(c10::ScalarType /*dtype*/) { return nullptr; }

 protected:
  MarkedStorage(std::int64_t elements, at::TensorOptions options, std::string released_message);
  ~MarkedStorage();

  void fill(const at::Tensor& donor) const;
  void release() const;
  /// Lets a released storage hand out `decoy` as its address, where it would throw.
  void point_at(void* decoy) const;
  void set_watched(bool watched) const;

  at::TensorOptions options_;
  std::string released_message_;

 private:
  c10::Storage storage_;
};

}  // namespace heddle
