#pragma once

#include <c10/util/FunctionRef.h>

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "graph/graph.h"
#include "graph/passes/usage.h"

namespace heddle::graph {

/// An ATen operator's name without its namespace. Empty for any other node.
std::string_view aten_name(const Node& node);
/// The operand of a tensor argument. It has no value if the argument is anything else.
const Operand& operand_at(const Node& node, std::size_t position);
std::vector<Operand> results_of(const Node& node);

Argument tensor_argument(Operand operand, bool is_written = false);
inline Argument constant_argument(c10::IValue constant) { return {Argument::Kind::kConstant, std::move(constant)}; }

/// Replaces a graph's nodes, one at a time and in order.
class Rewriter {
 public:
  explicit Rewriter(Graph& graph) : graph_(graph) {}

  /// Gives `visit` each node but the routines, which stay, and its position. Calls `barrier` before each routine, after
  /// each body, and at the end.
  void run(c10::function_ref<void(Node&, std::size_t)> visit, c10::function_ref<void()> barrier = [] {});

  [[nodiscard]] Graph& graph() const { return graph_; }
  [[nodiscard]] Layout layout_of(const Operand& operand) const { return graph_.layout_of(operand); }
  /// A value on the CPU, which some node must then make.
  ValueId add_value(Layout layout);
  /// From now on `value` is no more than a name for the start of `other`.
  void merge(ValueId value, ValueId other) { merged_[value] = other; }

  void keep(Node node) { graph_.nodes.push_back(std::move(node)); }
  /// `name` is as in "mm" or "add.Tensor".
  void call(std::string_view name, std::vector<Argument> arguments, ValueId result = kNoValue);
  void copy(Operand from, Operand to);
  /// The kernel gets the addresses of what it `reads`, and then of what it `writes`. `makes` are allocated first.
  void launch(Kernel kernel, std::vector<Operand> reads, std::vector<Operand> writes, std::vector<ValueId> makes);
  /// The kernel reads all the operator's tensors, and writes all its results.
  void replace(const Node& node, Kernel kernel);
  void allocate(ValueId value);

 private:
  void follow_merges(Operand& operand) const;

  Graph& graph_;
  std::unordered_map<ValueId, ValueId> merged_;
};

/// Offers `lower` each operator that suits kernels and has no `out` argument. It emits other nodes, or returns false.
void lower_operators(Graph& graph, c10::function_ref<bool(Rewriter&, const Node&, const Usages&)> lower);

/// A kernel's operand.
template <class T = float>
T* address_as(Addresses addresses, std::size_t position) {
  return reinterpret_cast<T*>(addresses[position]);
}

}  // namespace heddle::graph
