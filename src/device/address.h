#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>

namespace heddle {

/// Equal for two tensors exactly if they start at the same byte.
using DeviceAddress = std::pair<const void*, std::int64_t>;

inline DeviceAddress device_address_of(const at::Tensor& tensor) {
  // On MPS a storage points to a buffer's handle, not to its memory. With an offset added, it may be another handle.
  if (tensor.is_mps()) return {tensor.storage().data(), tensor.storage_offset() * tensor.element_size()};
  return {tensor.const_data_ptr(), 0};
}

}  // namespace heddle
