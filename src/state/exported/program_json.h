#pragma once

#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "state/exported/trees.h"

namespace heddle::exported {

/// A parameter, a buffer or a constant of a graph that is to be written.
struct WrittenWeight {
  pt2::Input::Role role;
  /// Several for a tied weight.
  std::vector<std::string> names;
  bool requires_grad = false;
};

/// The texts of an archive. Its tensors are on the CPU, whatever device they were traced on.
struct ProgramJson {
  std::string program;
  std::string weights;
  std::string constants;
  /// For each weight, the record that must have its values, packed.
  std::vector<std::string> records;
};

/// The graph's inputs are the tensors of `arguments`, which is a tuple, and then the weights. Its outputs are the
/// tensors of `result`. Throws a `UsageError` if an operator has an argument that the format cannot hold.
ProgramJson program_json(const graph::Graph& graph, std::span<const WrittenWeight> weights, const Tree& arguments,
                         const Tree& result);

}  // namespace heddle::exported
