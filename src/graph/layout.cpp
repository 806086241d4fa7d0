#include "graph/layout.h"

#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>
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

Layout Layout::contiguous(c10::ScalarType dtype, c10::IntArrayRef sizes) {
  return {dtype, c10::DimVector(sizes), c10::contiguous_strides(sizes)};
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

std::int64_t Layout::elements() const { return c10::multiply_integers(sizes); }

c10::DimVector Layout::outermost_first() const {
  c10::DimVector dims;
  for (std::int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    if (sizes[dim] != 1) dims.push_back(dim);
  }
  std::ranges::sort(dims, {}, [&](std::int64_t dim) { return std::pair(-strides[dim], dim); });
  return dims;
}

bool Layout::overlaps_itself() const {
  c10::DimVector dims = outermost_first();
  for (std::int64_t reach = 0; !dims.empty(); dims.pop_back()) {
    if (strides[dims.back()] <= reach) return true;
    reach += (sizes[dims.back()] - 1) * strides[dims.back()];
  }
  return false;
}

bool Layout::is_dense() const {
  return !overlaps_itself() && bytes() == elements() * static_cast<std::int64_t>(c10::elementSize(dtype));
}

bool Layout::is_contiguous() const { return is_dense() && std::ranges::is_sorted(outermost_first()); }

bool Layout::is_channels_last() const {
  return sizes.size() >= 2 && broadcast_to(sizes).strides == channels_last().broadcast_to(sizes).strides;
}

bool Layout::has_places_of(const Layout& other) const { return broadcast_to(sizes) == other.broadcast_to(other.sizes); }

bool Layout::may_overlap(const Layout& other) const {
  if (offset + bytes() <= other.offset || other.offset + other.bytes() <= offset) return false;
  // Columns of one matrix interleave, but have their own remainders by its row stride.
  const auto remainders = [](const Layout& layout, std::int64_t period) {
    const auto size = static_cast<std::int64_t>(c10::elementSize(layout.dtype));
    const std::int64_t first = ((layout.offset % period) + period) % period;
    std::int64_t end = first + size;
    for (std::size_t dim = 0; dim < layout.sizes.size(); ++dim)
      end += (layout.sizes[dim] - 1) * (layout.strides[dim] * size % period);
    return end <= period ? std::pair(first, end) : std::pair(std::int64_t{0}, period);
  };
  return std::ranges::all_of(strides, [&](std::int64_t stride) {
    if (stride == 0) return true;
    const std::int64_t period = stride * static_cast<std::int64_t>(c10::elementSize(dtype));
    const auto [first, end] = remainders(*this, period);
    const auto [their_first, their_end] = remainders(other, period);
    return first < their_end && their_first < end;
  });
}

Layout Layout::channels_last() const {
  c10::DimVector moved = sizes;
  std::rotate(moved.begin() + 1, moved.begin() + 2, moved.end());
  Layout layout{dtype, sizes, c10::contiguous_strides(moved)};
  std::rotate(layout.strides.begin() + 1, layout.strides.end() - 1, layout.strides.end());
  return layout;
}

Layout Layout::transposed() const {
  Layout layout = *this;
  std::ranges::reverse(layout.sizes);
  std::ranges::reverse(layout.strides);
  return layout;
}

Layout Layout::narrowed(std::size_t dim, std::int64_t start, std::int64_t length) const {
  Layout layout = *this;
  layout.sizes[dim] = length;
  layout.offset += start * strides[dim] * static_cast<std::int64_t>(c10::elementSize(dtype));
  return layout;
}

Layout Layout::broadcast_to(c10::IntArrayRef wanted) const {
  Layout layout = *this;
  layout.sizes = c10::DimVector(wanted);
  layout.strides.assign(wanted.size(), 0);
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1) layout.strides[wanted.size() - sizes.size() + dim] = strides[dim];
  }
  return layout;
}

at::Tensor exact_copy(const at::Tensor& tensor) {
  const Layout layout = Layout::of(tensor, origin_of(tensor));
  const at::Tensor bytes = heddle::tensor_on(tensor.storage(), at::kByte, {layout.bytes()}, {1}, origin_of(tensor));
  return layout.tensor_on(bytes.clone().storage(), 0);
}

}  // namespace heddle::graph
