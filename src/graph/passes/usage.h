#pragma once

#include <cstdint>
#include <vector>

#include "graph/graph.h"

namespace heddle::graph {

/// How a graph uses one of its values.
struct Usage {
  enum class Owner : std::uint8_t {
    /// It shares no memory while operators and kernels use it.
    kGraph,
    /// It shares no memory with another capture.
    kCapture,
    /// An argument, or known to a routine. It may share memory with any value that is not the graph's.
    kUnknown,
  };

  Owner owner = Owner::kGraph;
  /// Operands and outputs.
  std::int32_t uses = 0;
  /// The position of a node, or -1.
  std::int32_t maker = -1;
  std::int32_t last_user = -1;
  bool is_output = false;
  /// Something may keep it: it is an output, or a routine or a foreign operator has it.
  bool leaves = false;
  /// No view reaches outside its layout, as one does after an operator has resized it.
  bool stays_within = true;
};

/// As the graph was when this was made. Later values count as the graph's own.
class Usages {
 public:
  explicit Usages(const Graph& graph);

  const Usage& operator[](ValueId value) const { return value < std::ssize(usages_) ? usages_[value] : fresh_; }
  [[nodiscard]] bool is_used(ValueId value) const { return value != kNoValue && (*this)[value].uses > 0; }
  [[nodiscard]] bool may_overlap(ValueId first, const Layout& of_first, ValueId second, const Layout& of_second) const;

 private:
  std::vector<Usage> usages_;
  Usage fresh_;
};

/// Whether a kernel can take the place of an operator: all its tensors are on the CPU and hold just what their memory
/// does, and their layouts say how much its results need.
bool suits_kernels(const Graph& graph, const Usages& usages, const Node& node);

}  // namespace heddle::graph
