#pragma once

#include <optional>
#include <string_view>

#include "graph/passes/formulas.h"

namespace heddle::graph {

class FormulaCall;

/// A number in a formula. Arithmetic on terms appends instructions to their call.
struct Term {
  FormulaCall* call;
  std::int32_t position;
};

/// An operator's arguments, as its formula sees them. Asking for one that a loop cannot use declines the call.
class FormulaCall {
 public:
  FormulaCall(const Graph& graph, const Node& node, Operand target);

  /// A tensor or a number.
  Term operator[](std::size_t position);
  [[nodiscard]] std::size_t size() const { return node_.arguments.size(); }
  [[nodiscard]] bool has(std::size_t position) const;
  /// For an argument that must not be a tensor.
  double number(std::size_t position);
  [[nodiscard]] std::string_view text(std::size_t position) const {
    return node_.arguments[position].constant.toStringView();
  }
  [[nodiscard]] std::int64_t elements(std::size_t position) const {
    return graph_.layout_of(node_.arguments[position].operands.at(0)).elements();
  }

  Term constant(double value);
  Term apply(Loop::Op op, Term first, Term second = {}, Term third = {});
  Term decline();

  /// Whether LibTorch may round one of the arguments to bf16 before it compares them.
  [[nodiscard]] bool may_round_arguments() const { return reads_bfloat16_ && reads_finer_; }
  [[nodiscard]] bool reads_only_truth() const { return !reads_bfloat16_ && !reads_float_ && !reads_number_; }
  /// Empty if it was declined.
  std::optional<Assignment> finish(Term result);

 private:
  Term append(const Loop::Instruction& instruction);
  Term argument_number(const c10::Scalar& number);

  const Graph& graph_;
  const Node& node_;
  Assignment assignment_;
  bool is_declined_ = false;
  bool reads_bfloat16_ = false;
  bool reads_float_ = false;
  bool reads_number_ = false;
  bool reads_finer_ = false;
};

}  // namespace heddle::graph
