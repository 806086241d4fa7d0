#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <map>
#include <vector>

#include "checkpoint/format/pt2/program.h"

/// Models from and to Python's .pt2 files.
namespace heddle::exported {

namespace pt2 = checkpoint::pt2;

/// What may differ from the export, whose graph has all of it as constants.
struct Setting {
  /// For each module of the tree.
  std::vector<bool> training;
  c10::Device device = c10::kCPU;
  /// What the weights and inputs have been cast to, by their dtypes in the export. Empty if none has been.
  std::map<c10::ScalarType, c10::ScalarType> dtypes = {};
  bool has_autocast = false;

  /// For a weight or an input.
  [[nodiscard]] c10::ScalarType stored_dtype(c10::ScalarType exported) const;
  /// For a cast, a new tensor or a constant. A graph does not tell `.float()` from `.to(weight.dtype)`, so what was
  /// fp32 stays so until it meets a narrower tensor.
  [[nodiscard]] c10::ScalarType computed_dtype(c10::ScalarType exported) const;

  bool operator==(const Setting&) const = default;
};

double largest_value_of(c10::ScalarType dtype);

}  // namespace heddle::exported
