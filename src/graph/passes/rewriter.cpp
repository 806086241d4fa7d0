#include "graph/passes/rewriter.h"

#include <utility>

#include "compat/operators.h"

namespace heddle::graph {

std::string_view aten_name(const Node& node) {
  constexpr std::string_view kNamespace = "aten::";
  const std::string_view name = node.op ? node.op->operator_name().name : std::string_view();
  return name.starts_with(kNamespace) ? name.substr(kNamespace.size()) : std::string_view();
}

const Operand& operand_at(const Node& node, std::size_t position) {
  static const Operand kNone;
  const Argument& argument = node.arguments.at(position);
  return argument.kind == Argument::Kind::kTensor ? argument.operands[0] : kNone;
}

std::vector<Operand> results_of(const Node& node) {
  std::vector<Operand> operands;
  operands.reserve(node.results.size());
  for (const ValueId result : node.results) operands.push_back({result});
  return operands;
}

Argument tensor_argument(Operand operand, bool is_written) {
  return {Argument::Kind::kTensor, {}, {std::move(operand)}, is_written};
}

void Rewriter::run(c10::function_ref<void(Node&, std::size_t)> visit, c10::function_ref<void()> barrier) {
  struct Body {
    std::size_t new_routine;
    std::size_t old_last;
  };
  std::vector<Body> bodies;
  std::vector<Node> nodes = std::exchange(graph_.nodes, {});
  for (std::size_t index = 0; index < nodes.size(); ++index) {
    Node& node = nodes[index];
    for (Argument& argument : node.arguments) {
      for (Operand& operand : argument.operands) follow_merges(operand);
    }
    if (node.routine) {
      barrier();
      if (node.body > 0) bodies.push_back({graph_.nodes.size(), index + node.body});
      keep(std::move(node));
    } else {
      visit(node, index);
    }
    for (; !bodies.empty() && bodies.back().old_last == index; bodies.pop_back()) {
      barrier();
      const std::size_t routine = bodies.back().new_routine;
      graph_.nodes[routine].body = static_cast<std::int32_t>(graph_.nodes.size() - routine - 1);
    }
  }
  barrier();
  for (Operand& output : graph_.outputs) follow_merges(output);
}

void Rewriter::follow_merges(Operand& operand) const {
  if (const auto found = merged_.find(operand.value); found != merged_.end())
    operand = {found->second, layout_of(operand)};
}

ValueId Rewriter::add_value(Layout layout) {
  graph_.values.push_back({std::move(layout)});
  return static_cast<ValueId>(graph_.values.size() - 1);
}

void Rewriter::call(std::string_view name, std::vector<Argument> arguments, ValueId result) {
  const std::size_t dot = name.find('.');
  const std::string overload(dot == std::string_view::npos ? "" : name.substr(dot + 1));
  const std::string qualified = "aten::" + std::string(name.substr(0, dot));
  keep({.op = c10::Dispatcher::singleton().findSchemaOrThrow(qualified.c_str(), overload.c_str()),
        .arguments = std::move(arguments),
        .results = {result}});
}

void Rewriter::copy(Operand from, Operand to) {
  to.view = layout_of(to);
  call("copy_", {tensor_argument(std::move(to), true), tensor_argument(std::move(from)), constant_argument(false)});
}

void Rewriter::launch(Kernel kernel, std::vector<Operand> reads, std::vector<Operand> writes,
                      std::vector<ValueId> makes) {
  std::erase(makes, kNoValue);
  keep({.kernel = std::make_shared<const Kernel>(std::move(kernel)),
        .arguments = {{Argument::Kind::kTensors, {}, std::move(reads)},
                      {Argument::Kind::kTensors, {}, std::move(writes), /*is_written=*/true}},
        .results = std::move(makes)});
}

void Rewriter::replace(const Node& node, Kernel kernel) {
  std::vector<Operand> reads;
  for_each_operand(node, [&](const Operand& operand) { reads.push_back(operand); });
  launch(std::move(kernel), std::move(reads), results_of(node), node.results);
}

void Rewriter::allocate(ValueId value) { launch({"allocate", {}}, {}, {{value}}, {value}); }

void lower_operators(Graph& graph, c10::function_ref<bool(Rewriter&, const Node&, const Usages&)> lower) {
  const Usages usages(graph);
  Rewriter out(graph);
  out.run([&](Node& node, std::size_t /*index*/) {
    if (!suits_kernels(graph, usages, node) || has_out_argument(node.op->schema()) || !lower(out, node, usages))
      out.keep(std::move(node));
  });
}

}  // namespace heddle::graph
