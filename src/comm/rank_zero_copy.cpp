#include "comm/rank_zero_copy.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "comm/messages.h"

namespace heddle {
namespace {

using BeforeUse = c10::function_ref<bool(const at::Tensor&)>;

/// An expanded dimension is not writable, and travels as one element.
c10::DimVector sizes_in_transit(const at::Tensor& tensor) {
  c10::DimVector sizes(tensor.sizes());
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0) sizes[dim] = 1;
  }
  return sizes;
}

at::Tensor writable(const at::Tensor& tensor) {
  const c10::DimVector sizes = sizes_in_transit(tensor);
  const at::Tensor data = tensor.variable_data();
  return data.sizes() == c10::IntArrayRef(sizes) ? data : data.as_strided(sizes, data.strides());
}

/// With `before_use`, only the last tensor that it was given is sure to have its values.
void copy_message(Group& group, std::span<const at::Tensor> tensors, c10::Device way, BeforeUse before_use) {
  if (tensors.size() == 1 && tensors[0].device() == way && tensors[0].is_contiguous()) {
    if (before_use) before_use(tensors[0]);
    return group.broadcast(tensors[0].variable_data(), 0);
  }
  std::int64_t total = 0;
  for (const at::Tensor& tensor : tensors) total += c10::multiply_integers(sizes_in_transit(tensor));
  const at::Tensor packed = at::empty({total}, at::device(way).dtype(tensors[0].dtype()));
  std::vector<at::Tensor> parts;
  std::int64_t offset = 0;
  for (const at::Tensor& tensor : tensors) {
    const c10::DimVector sizes = sizes_in_transit(tensor);
    offset += parts.emplace_back(packed.as_strided(sizes, c10::contiguous_strides(sizes), offset)).numel();
  }
  const bool sends = group.rank() == 0;
  if (!before_use) {
    std::vector<at::Tensor> data(tensors.size());
    std::ranges::transform(tensors, data.begin(), writable);
    if (sends) at::_foreach_copy_(parts, data);
    group.broadcast(packed, 0);
    if (!sends) at::_foreach_copy_(data, parts);
    return;
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    before_use(tensors[i]);
    if (sends) parts[i].copy_(writable(tensors[i]));
  }
  group.broadcast(packed, 0);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (before_use(tensors[i]) || !sends) writable(tensors[i]).copy_(parts[i]);
  }
}

/// Without a `way`, each tensor travels from the device that it is on.
void copy_all(Group& group, std::span<const at::Tensor> given, std::optional<c10::Device> way, std::size_t most_bytes,
              BeforeUse before_use) {
  if (group.size() == 1) return;
  const auto kind_of = [&](const at::Tensor& tensor) {
    return (static_cast<int>(tensor.scalar_type()) << 8) | static_cast<int>(way.value_or(tensor.device()).type());
  };
  std::vector<at::Tensor> tensors(given.begin(), given.end());
  std::erase_if(tensors, [](const at::Tensor& each) { return each.numel() == 0 || each.layout() != at::kStrided; });
  std::ranges::stable_sort(tensors, {}, kind_of);
  const auto load_of = [&](const at::Tensor& tensor) {
    return Load{c10::multiply_integers(sizes_in_transit(tensor)) * tensor.itemsize(), kind_of(tensor)};
  };
  for (const auto message : cut_into_messages(tensors, most_bytes, load_of))
    copy_message(group, message, way.value_or(message[0].device()), before_use);
}

}  // namespace

void copy_from_rank_zero(Group& group, std::span<const at::Tensor> tensors) {
  copy_all(group, tensors, {}, kHostMessageBytes, {});
}

void copy_in_bulk_from_rank_zero(Group& group, std::span<const at::Tensor> tensors, std::size_t most_bytes,
                                 BeforeUse before_use) {
  copy_all(group, tensors, group.bulk_device(), std::min(most_bytes, group.message_bytes()), before_use);
}

}  // namespace heddle
