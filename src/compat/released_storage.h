#pragma once

#include <ATen/core/Tensor.h>

#include <string>

/// A storage can give up its memory and get other memory later, while every tensor and view on it stays valid.
namespace heddle {

#if __has_include(<c10/core/StorageMaterializer.h>)
inline constexpr bool kCanWatchAddresses = true;

/// Has `taken` called once, just before somebody is given a mutable pointer into the storage. It may change the
/// storage's memory. Const pointers are not seen. Null ends the watch.
inline void watch_address(c10::StorageImpl& storage, void (*taken)(c10::StorageImpl*)) {
  storage.clear_materializer();
  if (taken != nullptr) storage.set_materializer(taken);
}
#else
inline constexpr bool kCanWatchAddresses = false;

inline void watch_address(c10::StorageImpl& /*storage*/, void (* /*taken*/)(c10::StorageImpl*)) {}
#endif

/// From now on, reading the storage's address throws `message`. Its size stays, so views can still be made.
inline void release_storage(c10::StorageImpl& storage, const std::string& message) {
  watch_address(storage, nullptr);
  storage.set_data_ptr_noswap(c10::DataPtr(nullptr, storage.device()));
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

/// Moves in the memory of `donor`, which must be its storage's only user.
void refill_storage(c10::StorageImpl& storage, const at::Tensor& donor);

/// Gives a released storage an address that it does not own.
void point_storage_at(c10::StorageImpl& storage, void* address);

inline c10::StorageImpl* storage_of(const c10::Storage& storage) { return storage.unsafeGetStorageImpl(); }

/// How many tensors share this one's storage, counting itself.
inline std::size_t storage_users(const at::Tensor& tensor) { return tensor.storage().use_count(); }

/// Unlike `Tensor::is_alias_of`, this is safe on released storages.
inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

}  // namespace heddle
