#pragma once

#include <vector>

#include "graph/passes/formulas.h"
#include "graph/passes/rewriter.h"
#include "graph/passes/usage.h"

namespace heddle::graph {

/// Elementwise operators that will run as one loop. A later one reads an earlier one's result from a register.
class FusedGroup {
 public:
  FusedGroup(const Usages& usages, const Layout& target)
      : usages_(&usages), sizes_(target.sizes), order_(target.outermost_first()) {}

  /// Whether the loop has the assignment's shape and room for it, and each element would still depend only on its own.
  [[nodiscard]] bool can_take(const Assignment& assignment) const;
  void take(Node node, const Assignment& assignment);

  /// Whether it matters which runs first, the group or the node.
  [[nodiscard]] bool conflicts_with(const Graph& graph, const Node& node) const;
  /// Whether it may run after a later operator. That keeps its inputs longer, and the operator may throw.
  [[nodiscard]] bool can_wait() const;

  void emit(Rewriter& out);

 private:
  struct Access {
    Operand operand;
    /// The instruction that has its values now, or -1.
    std::int32_t current = -1;
    /// The one whose result it gets, or -1.
    std::int32_t stored = -1;
    bool is_made_here = false;
  };

  [[nodiscard]] bool clashes(const Operand& first, const Operand& second) const;
  std::size_t access_for(const Operand& operand);
  std::int32_t append(const Loop::Instruction& instruction);
  [[nodiscard]] bool is_used_elsewhere(ValueId value) const;
  [[nodiscard]] bool is_better_as_operators(const Loop& loop) const;

  const Usages* usages_;
  c10::DimVector sizes_;
  c10::DimVector order_;
  std::vector<Node> nodes_;
  std::vector<Access> accesses_;
  /// A load names a position in `accesses_`.
  std::vector<Loop::Instruction> instructions_;
};

/// Up to this size, dispatch is much of an elementwise operator's time.
inline constexpr std::int64_t kFewElements = 1 << 14;

}  // namespace heddle::graph
