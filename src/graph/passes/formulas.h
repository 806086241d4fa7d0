#pragma once

#include <optional>
#include <vector>

#include "cpu/loop.h"
#include "graph/graph.h"

namespace heddle::graph {

/// What an elementwise operator does to each element.
struct Assignment {
  /// These all have views, of the target's sizes.
  Operand target;
  std::vector<Operand> reads;
  /// A load names a position in `reads`.
  std::vector<Loop::Instruction> instructions;
  /// The position of the instruction that gives the target its value.
  std::int32_t result = 0;
};

/// Empty unless a `Loop` can do the node's work. The node must suit kernels.
std::optional<Assignment> assignment_of(const Graph& graph, const Node& node);

std::optional<Loop::Type> loop_type_of(c10::ScalarType dtype);

}  // namespace heddle::graph
