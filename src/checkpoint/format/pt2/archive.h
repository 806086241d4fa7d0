#pragma once

#include <optional>
#include <vector>

#include "checkpoint/format/pt2/program.h"
#include "checkpoint/format/record.h"

namespace heddle::checkpoint::pt2 {

/// A view of a record, as a tensor is of its storage. It lies within the record.
struct Weight {
  Record record;
  const Dtype* dtype;
  Shape shape;
  Shape strides;
  std::int64_t offset;  // in elements
  bool requires_grad;
  bool was_on_cpu;
};

/// What `torch.export.save` wrote, without the weights' values.
struct Archive {
  Program program;
  /// One for each of the program's inputs, and empty for its arguments.
  std::vector<std::optional<Weight>> weights;
};

/// Whether a file is a .pt2 of any kind.
bool is_archive(const ByteSource& source);
Archive read_archive(const ByteSource& source);

}  // namespace heddle::checkpoint::pt2
