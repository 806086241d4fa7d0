#include "graph/text.h"

#include <array>
#include <charconv>

#include "base/text.h"

namespace heddle::graph {
namespace {

std::string text_of_list(c10::IntArrayRef numbers) {
  std::string text;
  for (const std::int64_t number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return "[" + text + "]";
}

std::string text_of_shape(const Layout& layout) { return c10::toString(layout.dtype) + text_of_list(layout.sizes); }

std::string text_of_constant(const c10::IValue& value) {
  if (value.isDouble()) return text_of_number(value.toDouble());
  if (value.isInt()) return std::to_string(value.toInt());
  if (value.isIntList()) return text_of_list(value.toDimVector());
  if (value.isNone() || value.isTensor()) return "None";
  return concat(value);
}

std::string text_of_operand(const Graph& graph, const Operand& operand) {
  if (operand.value == kNoValue) return "None";
  const at::Tensor& constant = graph.values[operand.value].constant;
  std::string text = constant.defined() ? text_of_constant(constant.item()) : "%" + std::to_string(operand.value);
  if (!operand.view) return text;
  const Layout& view = *operand.view;
  text += " as " + text_of_shape(view) + " by " + text_of_list(view.strides);
  if (view.offset != 0) text += " from byte " + std::to_string(view.offset);
  return text + (view.is_conjugate ? " conjugated" : "") + (view.is_negated ? " negated" : "");
}

void append(std::string& list, const std::string& item) { list += list.empty() ? item : ", " + item; }

std::string text_of_operands(const Graph& graph, const std::vector<Operand>& operands) {
  std::string text;
  for (const Operand& operand : operands) append(text, text_of_operand(graph, operand));
  return text;
}

std::string text_of_values(const Graph& graph, const std::vector<ValueId>& values) {
  std::string text;
  for (const ValueId value : values) {
    if (value == kNoValue) continue;
    const auto& layout = graph.values[value].layout;
    append(text, "%" + std::to_string(value) + (layout ? " " + text_of_shape(*layout) : ""));
  }
  return text;
}

std::string text_of_node(const Graph& graph, const Node& node) {
  std::string arguments;
  for (const Argument& argument : node.arguments) {
    const std::string operands = text_of_operands(graph, argument.operands);
    append(arguments, argument.kind == Argument::Kind::kConstant ? text_of_constant(argument.constant)
                      : argument.kind == Argument::Kind::kTensor ? operands
                                                                 : "[" + operands + "]");
  }
  const std::string results = text_of_values(graph, node.results);
  const std::string call = node.op       ? c10::toString(node.op->operator_name())
                           : node.kernel ? node.kernel->name
                                         : node.routine->name;
  return results + (results.empty() ? "" : " = ") + call + (arguments.empty() ? "" : "(" + arguments + ")");
}

}  // namespace

std::string text_of_number(double number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr};
}

std::vector<std::string> lines_of(const Graph& graph) {
  std::vector<std::string> lines = {"takes " + text_of_values(graph, graph.inputs)};
  std::int32_t in_body = 0;
  for (const Node& node : graph.nodes) {
    lines.push_back((in_body > 0 ? "  " : "") + text_of_node(graph, node));
    in_body = std::max(in_body - 1, node.body);
  }
  lines.push_back("returns " + text_of_operands(graph, graph.outputs));
  return lines;
}

}  // namespace heddle::graph
