#pragma once

#include <ATen/core/Tensor.h>

#include <string>

/// A storage can give up its memory and get other memory later, while every tensor and view on it stays valid.
namespace heddle {

/// From now on, reading the storage's address throws `message`. Its size stays, so views can still be made.
inline void release_storage(c10::StorageImpl& storage, const std::string& message) {
  storage.set_data_ptr_noswap(c10::DataPtr(nullptr, storage.device()));
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

/// Moves in the memory of `donor`, which must be its storage's only user.
void refill_storage(c10::StorageImpl& storage, const at::Tensor& donor);

inline c10::StorageImpl* storage_of(const c10::Storage& storage) { return storage.unsafeGetStorageImpl(); }

/// How many tensors share this one's storage, counting itself.
inline std::size_t storage_users(const at::Tensor& tensor) { return tensor.storage().use_count(); }

/// Unlike `Tensor::is_alias_of`, this is safe on released storages.
inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

}  // namespace heddle
