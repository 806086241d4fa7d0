#include "step/compile/restart.h"

#include <span>

#include "compat/operators.h"

namespace heddle::compile {
namespace {

/// Up to and with the last routine that may ask for a restart.
std::span<const graph::Node> nodes_before_restart(const graph::Graph& graph) {
  std::size_t end = graph.nodes.size();
  while (end > 0 && !(graph.nodes[end - 1].routine && graph.nodes[end - 1].routine->may_restart)) --end;
  return std::span(graph.nodes).first(end);
}

}  // namespace

std::optional<std::string> obstacle_to_restart(const DryRun& dry) {
  const graph::Graph& graph = dry.recording.graph;
  const auto nodes = nodes_before_restart(graph);
  if (!nodes.empty() && !dry.escaped.empty()) return kRebinds;
  std::vector<bool> is_gradient(graph.values.size());
  for (const graph::Node& node : nodes) {
    const graph::Routine* routine = node.routine.get();
    if (routine != nullptr && !routine->is_pure && !routine->can_repeat && !routine->may_restart)
      return "calls all_gather_rows after " + routine->name + "; only zero_grad may come before it";
    bool uses_gradient = false;
    graph::for_each_operand(node, [&](const graph::Operand& operand) { uses_gradient |= is_gradient[operand.value]; });
    if (uses_gradient && !(node.op && is_zero_in_place(node.op->schema())))
      return "uses a gradient before it calls all_gather_rows";
    for (const graph::ValueId result : node.results) {
      if (result != graph::kNoValue) is_gradient[result] = routine != nullptr && routine->is_pure;
    }
  }
  return std::nullopt;
}

std::optional<std::vector<std::size_t>> inputs_written_before_restart(const graph::Graph& graph) {
  const auto nodes = nodes_before_restart(graph);
  if (nodes.empty()) return std::nullopt;
  std::vector<bool> is_written(graph.values.size());
  for (const graph::Node& node : nodes)
    graph::for_each_written(node, [&](const graph::Operand& operand) { is_written[operand.value] = true; });
  std::vector<std::size_t> positions;
  for (std::size_t position = 0; position < graph.inputs.size(); ++position) {
    if (is_written[graph.inputs[position]]) positions.push_back(position);
  }
  return positions;
}

}  // namespace heddle::compile
