#include "state/exported/writes.h"

#include <algorithm>
#include <ranges>
#include <vector>

#include "compat/operator_watch.h"

namespace heddle::exported {

Writes::Writes(const pt2::Program& program, const Operators& operators) { mark(program.graph, operators); }

bool Writes::reach(const pt2::Graph& graph, const pt2::Argument& value) const {
  bool found = false;
  const Names& names = written_.at(&graph);
  pt2::for_each_reference(value, [&](const pt2::Reference& each) { found = found || names.contains(each.name); });
  return found;
}

/// Backwards, so that a write is known before the view that it goes through.
void Writes::mark(const pt2::Graph& graph, const Operators& operators) {
  Names& names = written_[&graph];
  for (const pt2::Node& node : graph.nodes | std::views::reverse) {
    const auto op = operators.find(node.target);
    const bool result_is_written =
        std::ranges::any_of(node.outputs, [&](const pt2::Argument& output) { return reach(graph, output); });
    for (const auto& [name, input] : node.inputs) {
      if (const auto* region = input.as<std::shared_ptr<const pt2::Graph>>())
        mark_region(graph, node, **region, operators);
      const auto position = op != operators.end() ? op->second.schema().argumentIndexWithName(name) : std::nullopt;
      if (!position) continue;
      const c10::Argument& formal = op->second.schema().arguments()[*position];
      if (is_written(formal) || (result_is_written && formal.alias_info() != nullptr))
        pt2::for_each_reference(input, [&](const pt2::Reference& each) { names.insert(each.name); });
    }
  }
}

void Writes::mark_region(const pt2::Graph& outer, const pt2::Node& node, const pt2::Graph& region,
                         const Operators& operators) {
  for (std::size_t i = 0; i < std::min(node.outputs.size(), region.outputs.size()); ++i) {
    const auto* result = region.outputs[i].as<pt2::Reference>();
    if (result != nullptr && reach(outer, node.outputs[i])) written_[&region].insert(result->name);
  }
  mark(region, operators);
  // The region's inputs are the node's last operands.
  std::vector<const pt2::Argument*> operands;
  for (const auto& [name, input] : node.inputs) {
    for (const pt2::Argument& item : input.items()) operands.push_back(&item);
  }
  for (std::size_t back = 1; back <= std::min(operands.size(), region.inputs.size()); ++back) {
    const auto* operand = operands[operands.size() - back]->as<pt2::Reference>();
    if (operand != nullptr && reach(region, region.inputs[region.inputs.size() - back]))
      written_[&outer].insert(operand->name);
  }
}

}  // namespace heddle::exported
