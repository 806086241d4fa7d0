#include "compat/released_storage.h"

#include <torch/version.h>

#include "compat/private_member.h"

namespace heddle {
namespace {

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 12
HEDDLE_EXPOSE(Throws, c10::StorageImpl, bool, throw_on_immutable_data_ptr_);
void allow_access(c10::StorageImpl& storage) { storage.*member_of(Throws()) = false; }
#else
void allow_access(c10::StorageImpl& storage) { storage.clear_data_ptr_access_error_msg_(); }
#endif

}  // namespace

void refill_storage(c10::StorageImpl& storage, const at::Tensor& donor) {
  allow_access(storage);
  storage.set_data_ptr_noswap(donor.storage().set_data_ptr(c10::DataPtr(nullptr, donor.device())));
}

void point_storage_at(c10::StorageImpl& storage, void* address) {
  allow_access(storage);
  storage.set_data_ptr_noswap(c10::DataPtr(address, storage.device()));
}

}  // namespace heddle
