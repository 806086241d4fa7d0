#include "graph/passes/usage.h"

#include <algorithm>

#include "compat/operators.h"

namespace heddle::graph {

Usages::Usages(const Graph& graph) : usages_(graph.values.size()) {
  using enum Usage::Owner;
  for (std::size_t i = 0; i < graph.inputs.size(); ++i)
    usages_[graph.inputs[i]].owner = i < graph.arguments ? kUnknown : kCapture;
  const auto use = [&](const Operand& operand) -> Usage& {
    Usage& usage = usages_[operand.value];
    ++usage.uses;
    const std::optional<Layout>& view = operand.view;
    if (view && (view->offset < 0 || view->offset + view->bytes() > graph.values[operand.value].layout->bytes()))
      usage.stays_within = false;
    return usage;
  };
  for (std::int32_t index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    const bool keeps = node.routine || (node.op && may_depend_on_storage(node.op->schema()));
    for_each_operand(node, [&](const Operand& operand) {
      Usage& usage = use(operand);
      usage.last_user = index;
      if (usage.leaves && usage.owner == kGraph && !node.routine) usage.owner = kUnknown;
      if (keeps) usage.leaves = true;
    });
    for (const ValueId value : node.results) {
      if (value != kNoValue)
        usages_[value] = {
            .owner = keeps ? kUnknown : kGraph, .uses = usages_[value].uses, .maker = index, .last_user = index};
    }
  }
  for (const Operand& output : graph.outputs) {
    if (output.value == kNoValue) continue;
    Usage& usage = use(output);
    usage.is_output = usage.leaves = true;
  }
}

bool Usages::may_overlap(ValueId first, const Layout& of_first, ValueId second, const Layout& of_second) const {
  using enum Usage::Owner;
  if (first == second) return of_first.may_overlap(of_second);
  const auto [better_known, less_known] = std::minmax((*this)[first].owner, (*this)[second].owner);
  return better_known != kGraph && less_known == kUnknown;
}

bool suits_kernels(const Graph& graph, const Usages& usages, const Node& node) {
  bool suits = node.op.has_value();
  const auto check = [&](const Operand& operand) {
    const Layout& layout = graph.layout_of(operand);
    suits = suits && graph.values[operand.value].device.is_cpu() && !layout.is_conjugate && !layout.is_negated &&
            layout.elements() > 0;
  };
  for_each_operand(node, check);
  for (const ValueId value : node.results) {
    if (value == kNoValue) continue;
    check({value});
    suits = suits && usages[value].stays_within && graph.layout_of({value}).is_dense();
  }
  return suits;
}

}  // namespace heddle::graph
