#include "graph/passes/formula_call.h"

#include <ATen/ExpandUtils.h>

#include <cmath>
#include <limits>

#include "compat/storage.h"

namespace heddle::graph {

std::optional<Loop::Type> loop_type_of(c10::ScalarType dtype) {
  if (dtype == at::kFloat) return Loop::Type::kFloat;
  if (dtype == at::kBFloat16) return Loop::Type::kBFloat16;
  return dtype == at::kBool ? std::optional(Loop::Type::kBool) : std::nullopt;
}

FormulaCall::FormulaCall(const Graph& graph, const Node& node, Operand target) : graph_(graph), node_(node) {
  target.view = graph.layout_of(target).broadcast_to(graph.layout_of(target).sizes);
  is_declined_ = !loop_type_of(target.view->dtype) || target.view->overlaps_itself();
  assignment_.target = std::move(target);
}

Term FormulaCall::append(const Loop::Instruction& instruction) {
  assignment_.instructions.push_back(instruction);
  return {this, static_cast<std::int32_t>(assignment_.instructions.size() - 1)};
}

Term FormulaCall::constant(double value) {
  if (std::isfinite(value) && std::abs(value) > std::numeric_limits<float>::max()) return decline();
  return append({.op = Loop::Op::kConstant, .constant = static_cast<float>(value)});
}

Term FormulaCall::apply(Loop::Op op, Term first, Term second, Term third) {
  return append({op, first.position, second.position, third.position});
}

Term FormulaCall::decline() {
  is_declined_ = true;
  return append({Loop::Op::kConstant});
}

bool FormulaCall::has(std::size_t position) const {
  const Argument& argument = node_.arguments[position];
  return argument.kind == Argument::Kind::kTensor || argument.constant.isScalar();
}

double FormulaCall::number(std::size_t position) {
  const c10::IValue& value = node_.arguments[position].constant;
  if (value.isScalar() && !value.isComplexDouble()) return value.toScalar().toDouble();
  decline();
  return 0;
}

Term FormulaCall::argument_number(const c10::Scalar& number) {
  if (number.isComplex()) return decline();
  const double value = number.toDouble();
  reads_number_ = reads_number_ || (value != 0 && value != 1);
  const Term term = constant(value);
  reads_finer_ =
      reads_finer_ || (!is_declined_ && static_cast<float>(at::BFloat16(static_cast<float>(value))) != value);
  return term;
}

Term FormulaCall::operator[](std::size_t position) {
  const Argument& argument = node_.arguments[position];
  if (argument.kind != Argument::Kind::kTensor)
    return argument.constant.isScalar() ? argument_number(argument.constant.toScalar()) : decline();
  const Operand& operand = argument.operands[0];
  const at::Tensor& fixed = graph_.values[operand.value].constant;
  if (fixed.defined() && is_wrapped_number(fixed)) return argument_number(fixed.item());
  const Layout& layout = graph_.layout_of(operand);
  const c10::DimVector& sizes = assignment_.target.view->sizes;
  if (!loop_type_of(layout.dtype) || !at::is_expandable_to(layout.sizes, sizes)) return decline();
  reads_bfloat16_ = reads_bfloat16_ || layout.dtype == at::kBFloat16;
  reads_float_ = reads_float_ || layout.dtype == at::kFloat;
  reads_finer_ = reads_finer_ || layout.dtype == at::kFloat;
  assignment_.reads.push_back({operand.value, layout.broadcast_to(sizes)});
  return append({Loop::Op::kLoad, static_cast<std::int32_t>(assignment_.reads.size() - 1)});
}

std::optional<Assignment> FormulaCall::finish(Term result) {
  assignment_.result = result.position;
  return is_declined_ ? std::nullopt : std::optional(std::move(assignment_));
}

}  // namespace heddle::graph
