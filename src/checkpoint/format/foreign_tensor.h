#pragma once

#include <memory>
#include <string>

#include "checkpoint/format/contents.h"
#include "checkpoint/format/record.h"

namespace heddle::checkpoint {

/// What other programs' files say about a tensor, and a checkpoint never needs to.
struct ForeignTensor {
  /// Why Heddle cannot read it, such as "it is sparse". Its `StoredTensor` then has no dtype, shape or parts.
  std::string problem = {};
  /// In a file of `torch.save`, the bytes that the tensor is a view of.
  Record storage = {};
  bool conjugate = false;
  bool negative = false;
};

/// Keeps the tensor's place among the weights, so that it fails only a load that wants it.
inline StoredTensor unreadable_tensor(std::string problem) {
  StoredTensor tensor;
  tensor.foreign = std::make_shared<const ForeignTensor>(ForeignTensor{.problem = std::move(problem)});
  return tensor;
}

inline bool is_readable(const StoredTensor& tensor) { return tensor.dtype != nullptr; }

}  // namespace heddle::checkpoint
