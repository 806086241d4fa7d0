#include "compat/storage.h"

#include <ATen/ScalarOps.h>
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

c10::Storage storage_without_memory(std::size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(nullptr, at::kCPU), c10::GetCPUAllocator(), true};
}

at::Tensor wrap_number(const c10::Scalar& number) { return at::native::wrapped_scalar_tensor(number); }

c10::Scalar unwrap_number(const at::Tensor& number) {
  TORCH_CHECK(is_wrapped_number(number), "A tensor stands where a number belongs.");
  if (number.is_complex()) return *number.const_data_ptr<c10::complex<double>>();
  if (number.is_floating_point()) return *number.const_data_ptr<double>();
  if (number.scalar_type() == at::kBool) return *number.const_data_ptr<bool>();
  return *number.const_data_ptr<std::int64_t>();
}

}  // namespace heddle
