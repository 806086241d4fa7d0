#include "graph/layout.h"

#include <utility>

#include "compat/storage.h"

namespace heddle::graph {

Layout Layout::of(const at::Tensor& tensor, std::int64_t origin) {
  return {.dtype = tensor.scalar_type(),
          .sizes = c10::DimVector(tensor.sizes()),
          .strides = c10::DimVector(tensor.strides()),
          .offset = origin_of(tensor) - origin,
          .is_conjugate = tensor.is_conj(),
          .is_negated = tensor.is_neg()};
}

at::Tensor Layout::tensor_on(c10::Storage storage, std::int64_t origin) const {
  const std::int64_t first = (origin + offset) / static_cast<std::int64_t>(c10::elementSize(dtype));
  at::Tensor tensor = heddle::tensor_on(std::move(storage), dtype, sizes, strides, first);
  if (is_conjugate || is_negated) set_lazy_flags(tensor, is_conjugate, is_negated);
  return tensor;
}

bool Layout::has_shape_of(const at::Tensor& tensor) const {
  return tensor.defined() && tensor.scalar_type() == dtype && tensor.sizes().equals(sizes);
}

bool Layout::fits(const at::Tensor& tensor) const {
  if (!has_shape_of(tensor) || !is_plain(tensor)) return false;
  const c10::IntArrayRef theirs = tensor.strides();
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (theirs[dim] != strides[dim] && sizes[dim] > 1 && tensor.numel() > 0) return false;
  }
  return tensor.is_conj() == is_conjugate && tensor.is_neg() == is_negated;
}

std::int64_t Layout::bytes() const {
  std::int64_t last = 0;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 0) return 0;
    last += (sizes[dim] - 1) * strides[dim];
  }
  return (last + 1) * static_cast<std::int64_t>(c10::elementSize(dtype));
}

at::Tensor exact_copy(const at::Tensor& tensor) {
  const Layout layout = Layout::of(tensor, origin_of(tensor));
  const at::Tensor bytes = heddle::tensor_on(tensor.storage(), at::kByte, {layout.bytes()}, {1}, origin_of(tensor));
  return layout.tensor_on(bytes.clone().storage(), 0);
}

}  // namespace heddle::graph
