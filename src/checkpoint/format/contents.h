#pragma once

#include <heddle/error.h>

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/text.h"

/// What files say about their tensors. Nothing in this folder uses LibTorch, so that the fuzzers build in seconds.
namespace heddle::checkpoint {

/// A file's bytes are not what they should be. Parsers say what is wrong; their callers add the file's name.
class Damaged : public CheckpointError {
 public:
  using CheckpointError::CheckpointError;
};

template <class... Parts>
[[noreturn]] void malformed(const Parts&... parts) {
  throw Damaged(concat(parts...));
}

inline constexpr std::size_t kMostHeaderBytes = std::size_t{100} << 20;
inline constexpr std::size_t kMostManifestBytes = std::size_t{256} << 20;
inline constexpr std::size_t kMostNesting = 32;
inline constexpr std::size_t kMostDimensions = 32;
/// In one file of weights, or one index. A checkpoint may have more.
inline constexpr std::size_t kMostTensors = std::size_t{1} << 19;

struct Dtype {
  std::string_view name;  // safetensors'
  std::size_t bytes;
  std::string_view torch_name;
  std::string_view storage_class;  // empty for those that came after typed storages
};

std::span<const Dtype> dtypes();
const Dtype& dtype_named(std::string_view name);

using Shape = std::vector<std::int64_t>;

/// Throws unless the shape's bytes, and its strides, fit in 62 bits.
std::uint64_t elements_of(const Shape& shape);
Shape contiguous_strides(const Shape& shape);
std::string text_of(const Shape& shape);

/// A box within a tensor, and where a file has its values.
struct StoredPart {
  std::size_t file = 0;
  std::uint64_t position = 0;  // in bytes
  Shape offset;
  Shape shape;
  Shape strides;
};

struct ForeignTensor;

struct StoredTensor {
  const Dtype* dtype = nullptr;
  Shape shape;
  std::vector<StoredPart> parts;
  bool was_on_accelerator = false;
  /// Null in a checkpoint.
  std::shared_ptr<const ForeignTensor> foreign = {};

  [[nodiscard]] std::uint64_t bytes() const { return elements_of(shape) * dtype->bytes; }
};

StoredTensor stored_whole(const Dtype& dtype, const Shape& shape, std::uint64_t position);

/// Throws unless every byte of `part` lies before `end`.
void require_within(const std::string& key, const StoredPart& part, const Dtype& dtype, std::uint64_t end);

using Scalar = std::variant<bool, std::int64_t, std::uint64_t, double, std::string>;
using StoredTensors = std::map<std::string, StoredTensor>;

struct Contents {
  StoredTensors tensors = {};
  std::map<std::string, Scalar> values = {};
  /// Further keys of a tensor, such as a tied weight's.
  std::map<std::string, std::string> aliases = {};
  /// In one rank's own contents: the common keys that it did not have.
  std::set<std::string> absent = {};
};

/// Throws unless `name` is that of a file directly inside a folder.
void require_plain_name(const std::string& name);

}  // namespace heddle::checkpoint
