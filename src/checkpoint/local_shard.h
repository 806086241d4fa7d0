#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/format/contents.h"
#include "checkpoint/value_check.h"

namespace heddle {
struct Mesh;
}  // namespace heddle

namespace heddle::checkpoint {

/// A box within a tensor, as a view of the memory that has its values.
struct Part {
  Shape offset;
  at::Tensor values;
};

/// What this rank holds of a tensor.
struct LocalShard {
  enum class Kind : std::uint8_t {
    kOwn,  ///< It may differ from rank to rank.
    kParameter,
    kOptimizerState
  };

  c10::ScalarType dtype;
  Shape shape;
  std::vector<Part> parts;
  Kind kind = Kind::kOwn;
  /// Whether the ranks of a shard group, and those of a tensor-parallel group, hold different parts.
  bool sharded = false;
  bool divided = false;
  ValueCheck value_check = ValueCheck::kAnything;
  /// Of the job that has cut it, if it is sharded or divided.
  const Mesh* mesh = nullptr;
};

LocalShard whole_shard(const at::Tensor& tensor);

/// The boxes that make up `flat`, which is the range from element `start` of a dense tensor's memory.
std::vector<Part> parts_of_range(const at::Tensor& flat, std::int64_t start, c10::IntArrayRef sizes,
                                 c10::IntArrayRef strides);

/// The box of `whole` that `part` stands for.
at::Tensor box_in(const at::Tensor& whole, const Part& part);

/// Empty if a file cannot hold that type.
const Dtype* dtype_of(c10::ScalarType type);
c10::ScalarType scalar_type_of(const Dtype& dtype);

/// On the CPU and contiguous; a copy only if that takes one, or if `copy` asks.
at::Tensor packed(const at::Tensor& tensor, bool copy = false);
std::string_view bytes_of(const at::Tensor& packed);

}  // namespace heddle::checkpoint
