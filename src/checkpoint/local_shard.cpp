#include "checkpoint/local_shard.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

namespace heddle::checkpoint {
namespace {

/// Cuts a range into boxes, from the dimension with the largest stride inwards.
struct Cutter {
  const at::Tensor& flat;
  std::int64_t start;
  c10::IntArrayRef sizes;
  c10::IntArrayRef strides;
  std::vector<std::size_t> dims = {};  // those longer than 1
  std::vector<Part> parts = {};

  void cut(std::size_t level, Shape offset, std::int64_t from, std::int64_t to) {
    if (from == to) return;
    Shape shape(sizes.size(), 1);
    if (level == dims.size()) return add(std::move(offset), shape, from);
    const std::size_t dim = dims[level];
    const std::int64_t row = strides[dim];
    const std::int64_t first_whole = std::min(to, (from + row - 1) / row * row);
    const std::int64_t last_whole = std::max(first_whole, to / row * row);
    const auto at = [&](std::int64_t position) {
      offset[dim] = position / row % sizes[dim];
      return offset;
    };
    cut(level + 1, at(from), from, first_whole);
    if (last_whole > first_whole) {
      shape[dim] = (last_whole - first_whole) / row;
      for (std::size_t inner = level + 1; inner < dims.size(); ++inner) shape[dims[inner]] = sizes[dims[inner]];
      add(at(first_whole), shape, first_whole);
    }
    cut(level + 1, at(last_whole), last_whole, to);
  }

  void add(Shape offset, const Shape& shape, std::int64_t position) {
    parts.push_back({std::move(offset), flat.as_strided(shape, strides, flat.storage_offset() + position - start)});
  }
};

constexpr auto kScalarTypes =
    std::to_array<std::pair<std::string_view, c10::ScalarType>>({{"F32", at::kFloat},
                                                                 {"F64", at::kDouble},
                                                                 {"F16", at::kHalf},
                                                                 {"BF16", at::kBFloat16},
                                                                 {"I64", at::kLong},
                                                                 {"I32", at::kInt},
                                                                 {"I16", at::kShort},
                                                                 {"I8", at::kChar},
                                                                 {"U8", at::kByte},
                                                                 {"BOOL", at::kBool},
                                                                 {"C64", at::kComplexFloat},
                                                                 {"C128", at::kComplexDouble},
                                                                 {"U16", at::kUInt16},
                                                                 {"U32", at::kUInt32},
                                                                 {"U64", at::kUInt64},
                                                                 {"F8_E4M3", at::kFloat8_e4m3fn},
                                                                 {"F8_E5M2", at::kFloat8_e5m2}});

}  // namespace

LocalShard whole_shard(const at::Tensor& tensor) {
  LocalShard shard{tensor.scalar_type(), tensor.sizes().vec(), {}};
  if (tensor.numel() > 0) shard.parts.push_back({Shape(tensor.dim()), tensor.variable_data()});
  return shard;
}

std::vector<Part> parts_of_range(const at::Tensor& flat, std::int64_t start, c10::IntArrayRef sizes,
                                 c10::IntArrayRef strides) {
  const at::Tensor data = flat.variable_data();
  Cutter cutter{data, start, sizes, strides};
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1) cutter.dims.push_back(dim);
  }
  std::ranges::sort(cutter.dims, std::greater(), [&](std::size_t dim) { return strides[dim]; });
  cutter.cut(0, Shape(sizes.size()), start, start + flat.numel());
  return std::move(cutter.parts);
}

at::Tensor box_in(const at::Tensor& whole, const Part& part) {
  const auto skipped =
      std::inner_product(part.offset.begin(), part.offset.end(), whole.strides().begin(), whole.storage_offset());
  return whole.as_strided(part.values.sizes(), whole.strides(), skipped);
}

const Dtype* dtype_of(c10::ScalarType type) {
  const auto* found = std::ranges::find_if(kScalarTypes, [&](const auto& entry) { return entry.second == type; });
  return found != kScalarTypes.end() ? &dtype_named(found->first) : nullptr;
}

c10::ScalarType scalar_type_of(const Dtype& dtype) {
  return std::ranges::find_if(kScalarTypes, [&](const auto& entry) { return entry.first == dtype.name; })->second;
}

at::Tensor packed(const at::Tensor& tensor, bool copy) {
  if (!copy && tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg()) return tensor;
  return at::empty(tensor.sizes(), at::TensorOptions(tensor.scalar_type())).copy_(tensor);
}

std::string_view bytes_of(const at::Tensor& packed) {
  return {static_cast<const char*>(packed.const_data_ptr()), packed.nbytes()};
}

}  // namespace heddle::checkpoint
