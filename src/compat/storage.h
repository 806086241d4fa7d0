#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

/// Tensors as windows on a storage, without the dispatcher.
namespace heddle {

/// Refers to a storage without keeping its memory. No other storage gets its address meanwhile.
class WeakStorage {
 public:
  explicit WeakStorage(const c10::Storage& storage) : pointer_(storage.getWeakStorageImpl()) {}
  /// Null once the storage is gone.
  [[nodiscard]] c10::Storage lock() const { return pointer_.lock(); }
  /// Cheaper than `lock`. No other storage can have the address while this lives.
  [[nodiscard]] bool refers_to(const c10::Storage& storage) const {
    return pointer_._unsafe_get_target() == storage.unsafeGetStorageImpl();
  }
  bool operator==(const WeakStorage&) const = default;

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> pointer_;
};

/// A strided tensor on `storage`, of which autograd knows nothing. `offset` is in elements.
at::Tensor tensor_on(c10::Storage storage, c10::ScalarType dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                     std::int64_t offset);

/// Uninitialised.
c10::Storage storage_on_cpu(std::int64_t bytes);

/// With a size, but no memory yet.
c10::Storage storage_without_memory(std::size_t bytes);

/// All of a storage, as a vector.
inline at::Tensor whole_of(const c10::Storage& storage, c10::ScalarType dtype = at::kByte) {
  return tensor_on(storage, dtype, {static_cast<std::int64_t>(storage.nbytes() / c10::elementSize(dtype))}, {1}, 0);
}

/// Whether a storage, a dtype, sizes, strides and the two lazy flags say all about the tensor.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.has_storage() && !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor.is_meta() && !tensor._is_zerotensor();
}

inline void set_lazy_flags(const at::Tensor& tensor, bool is_conjugate, bool is_negated) {
  tensor._set_conj(is_conjugate);
  tensor._set_neg(is_negated);
}

/// The tensor that LibTorch makes of the 2 in `x * 2`. It does not take part in type promotion as others do.
inline bool is_wrapped_number(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); }
inline at::Tensor copy_of_wrapped_number(const at::Tensor& number) {
  at::Tensor copy = number.clone();
  copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

/// These two call no operator, so that no recording sees them.
at::Tensor wrap_number(const c10::Scalar& number);
c10::Scalar unwrap_number(const at::Tensor& number);

/// The same memory, without keeping it.
inline c10::Storage borrow(const c10::Storage& storage) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), c10::DataPtr(storage.mutable_data(), storage.device())};
}

/// Whether the memory is somebody else's, as after `from_blob`.
inline bool is_borrowed(const c10::Storage& storage) { return storage.allocator() == nullptr; }

}  // namespace heddle
