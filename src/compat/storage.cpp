#include "compat/storage.h"

#include <c10/core/CPUAllocator.h>

#include <utility>

namespace heddle {

at::Tensor tensor_on(c10::Storage storage, c10::ScalarType dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                     std::int64_t offset) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  at::Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

c10::Storage storage_on_cpu(std::int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), /*resizable=*/true};
}

}  // namespace heddle
