#pragma once

#include <cstdint>
#include <vector>

#include "graph/graph.h"

namespace heddle::graph {

/// Runs a graph, below autograd and autocast unless it says otherwise, and frees each value after its last use.
class Runner {
 public:
  explicit Runner(Graph graph);

  [[nodiscard]] const Graph& graph() const { return graph_; }
  /// The most that the values made by nodes take at one time.
  [[nodiscard]] std::int64_t peak_bytes() const;

  /// Whether only kernels use that input, and so nothing sees its tensor.
  [[nodiscard]] bool needs_only_address(std::size_t input) const { return !is_seen_[graph_.inputs[input]]; }

  /// With `evidence` it is a dry run, in which routines have stand-ins.
  std::vector<at::Tensor> run(std::vector<at::Tensor> inputs, Evidence* evidence = nullptr) const;

 private:
  class Frame;

  Graph graph_;
  /// For each node, the values whose last use it is.
  std::vector<std::vector<ValueId>> dying_;
  std::vector<bool> is_used_;
  std::vector<bool> is_seen_;
};

}  // namespace heddle::graph
