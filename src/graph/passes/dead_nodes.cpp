#include "graph/passes/dead_nodes.h"

#include <algorithm>

#include "compat/operators.h"

namespace heddle::graph {

void remove_dead_nodes(Graph& graph) {
  std::vector<bool> is_used(graph.values.size());
  const auto use = [&](const Operand& operand) {
    if (operand.value != kNoValue) is_used[operand.value] = true;
  };
  std::ranges::for_each(graph.outputs, use);
  const auto is_needed = [&](ValueId value) { return value != kNoValue && is_used[value]; };

  // How many nodes stay, from each position to the end.
  std::vector<std::int32_t> staying(graph.nodes.size() + 1);
  std::vector<Node> kept;
  for (std::size_t index = graph.nodes.size(); index-- > 0;) {
    Node& node = graph.nodes[index];
    const bool is_pure = node.op ? only_computes_results(*node.op) && node.numbers.empty() : node.routine->is_pure;
    const bool stays = !is_pure || std::ranges::any_of(node.results, is_needed);
    staying[index] = staying[index + 1] + (stays ? 1 : 0);
    if (!stays) continue;
    for_each_operand(node, use);
    node.body = staying[index + 1] - staying[index + 1 + node.body];
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
}

}  // namespace heddle::graph
