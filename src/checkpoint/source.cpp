#include "checkpoint/source.h"

#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "checkpoint/format/foreign_tensor.h"

namespace heddle::checkpoint {
namespace {

constexpr std::size_t kMostOpenFiles = 512;  // half of the usual limit on descriptors
constexpr std::int64_t kBufferBytes = std::int64_t{4} << 20;
constexpr std::int64_t kBytesPerThread = std::int64_t{256} << 10;

/// What a stored part and a held one have in common: where the file has it, and the memory for it.
struct Overlap {
  std::uint64_t position;
  at::Tensor into;
};

std::optional<Overlap> overlap_of(const StoredPart& stored, const Dtype& dtype, const Part& held) {
  const auto start = [&](std::size_t dim) { return std::max(stored.offset[dim], held.offset[dim]); };
  const auto length = [&](std::size_t dim) {
    return std::min(stored.offset[dim] + stored.shape[dim], held.offset[dim] + held.values.sizes()[dim]) - start(dim);
  };
  for (std::size_t dim = 0; dim < stored.shape.size(); ++dim) {
    if (length(dim) <= 0) return std::nullopt;
  }
  Overlap overlap{stored.position, held.values};
  for (std::size_t dim = 0; dim < stored.shape.size(); ++dim) {
    overlap.position += (start(dim) - stored.offset[dim]) * stored.strides[dim] * dtype.bytes;
    overlap.into = overlap.into.narrow(static_cast<std::int64_t>(dim), start(dim) - held.offset[dim], length(dim));
  }
  return overlap;
}

void read_bytes(const File& file, std::uint64_t position, const at::Tensor& into) {
  auto* bytes = static_cast<char*>(into.mutable_data_ptr());
  const at::Tensor range = at::from_blob(bytes, {static_cast<std::int64_t>(into.nbytes())}, at::kByte);
  // On LibTorch's threads, which are awake: starting one for each tensor would take as long as the read.
  at::TensorIterator::borrowing_nullary_op(range).for_each(
      [&](char** share, const std::int64_t* /*strides*/, std::int64_t count, std::int64_t /*rows*/) {
        file.read(position + (share[0] - bytes), share[0], count);
      },
      kBytesPerThread);
}

void read_box(const File& file, std::uint64_t position, const Dtype& dtype, const Shape& file_strides,
              const at::Tensor& into) {
  Shape strides = file_strides;
  std::int64_t extent = 1;
  std::int64_t outermost = 0;
  bool same_layout = true;
  for (std::int64_t dim = 0; dim < into.dim(); ++dim) {
    if (into.size(dim) == 1) strides[dim] = 0;
    extent += (into.size(dim) - 1) * strides[dim];
    same_layout = same_layout && (into.size(dim) == 1 || strides[dim] == into.stride(dim));
    if (strides[dim] > strides[outermost]) outermost = dim;
  }
  const c10::ScalarType type = scalar_type_of(dtype);
  if (same_layout && into.is_non_overlapping_and_dense() && into.is_cpu() && into.scalar_type() == type &&
      !into.is_conj() && !into.is_neg()) {
    return read_bytes(file, position, into);
  }
  if (extent * static_cast<std::int64_t>(dtype.bytes) <= kBufferBytes) {
    const at::Tensor buffer = at::empty({extent}, at::TensorOptions(type));
    read_bytes(file, position, buffer);
    into.copy_(buffer.as_strided(into.sizes(), strides));
    return;
  }
  const std::int64_t half = into.size(outermost) / 2;
  read_box(file, position, dtype, strides, into.narrow(outermost, 0, half));
  read_box(file, position + (half * strides[outermost] * dtype.bytes), dtype, strides,
           into.narrow(outermost, half, into.size(outermost) - half));
}

}  // namespace

ByteSource byte_source_of(const File& file) {
  return {file.size(), [&file](std::uint64_t position, std::size_t bytes) { return file.read(position, bytes); }};
}

const File& Source::file(std::size_t index) {
  if (const auto found = open_.find(index); found != open_.end()) return found->second;
  if (open_.size() == kMostOpenFiles) open_.erase(open_.begin());
  return open_.emplace(index, File::open(paths_.at(index), links_)).first->second;
}

void Source::prepare(const StoredTensor& tensor, const Part& into) {
  for (const StoredPart& part : tensor.parts) {
    if (!overlap_of(part, *tensor.dtype, into)) continue;
    file(part.file);
    check_crc(tensor);
  }
}

bool Source::check_crc(const StoredTensor& tensor) {
  if (!tensor.foreign || tensor.foreign->storage.crc == 0) return false;
  const Record& storage = tensor.foreign->storage;
  const std::size_t index = tensor.parts.front().file;
  if (intact_storages_.contains({index, storage.range.start})) return true;
  const ByteSource bytes = byte_source_of(file(index));
  naming(paths_[index], [&] { require_intact(bytes, storage); });
  intact_storages_.emplace(index, storage.range.start);
  return true;
}

void Source::read(const StoredTensor& tensor, const Part& into) {
  const c10::InferenceMode writable(into.values.is_inference());
  for (const StoredPart& part : tensor.parts) {
    if (const auto overlap = overlap_of(part, *tensor.dtype, into)) {
      read_box(file(part.file), overlap->position, *tensor.dtype, part.strides, overlap->into);
      if (tensor.foreign && tensor.foreign->conjugate) overlap->into.conj_physical_();
      if (tensor.foreign && tensor.foreign->negative) overlap->into.neg_();
    }
  }
}

at::Tensor Source::read_whole(const StoredTensor& tensor) {
  at::Tensor whole = at::empty(tensor.shape, at::TensorOptions(scalar_type_of(*tensor.dtype)));
  check_crc(tensor);
  read(tensor, {Shape(tensor.shape.size()), whole});
  return whole;
}

}  // namespace heddle::checkpoint
