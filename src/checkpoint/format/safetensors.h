#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "checkpoint/format/contents.h"

namespace heddle::checkpoint {

/// A file starts with its header's length, in this many bytes.
inline constexpr std::size_t kLengthBytes = 8;

/// The length that `start`, the first bytes of a file, gives. Throws unless the file can have such a header.
std::size_t header_length(std::string_view start, std::uint64_t file_bytes);
/// Throws unless the tensors fill the rest of the file exactly. One of an unknown dtype is an `unreadable_tensor`.
StoredTensors parse_safetensors_header(std::string_view header, std::uint64_t file_bytes);

struct TensorHeading {
  std::string name;
  const Dtype* dtype;
  Shape shape;
};

/// The format has no complex128. Such a tensor is written as float64 with a last dimension of 2, and a note in the
/// metadata by which Heddle reads it back.
bool is_written_as_pairs(const Dtype& dtype);

/// All that comes before the data, which must follow in this order. Wider dtypes go first, to stay aligned.
std::string safetensors_prefix(std::span<const TensorHeading> tensors);

/// Reads Hugging Face's index of a model in several files: the file of each tensor.
std::map<std::string, std::string> parse_shard_index(std::string_view text);

}  // namespace heddle::checkpoint
