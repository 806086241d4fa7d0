// The elementwise operators that fuse, each as LibTorch's CPU kernel computes it.

#include "graph/passes/formulas.h"

#include <numbers>
#include <unordered_map>

#include "compat/operators.h"
#include "graph/passes/formula_call.h"
#include "graph/passes/rewriter.h"

namespace heddle::graph {
namespace formulas {
namespace {

using enum Loop::Op;
using Call = FormulaCall;

Term term_of(Term term, Term /*other*/) { return term; }
Term term_of(double number, Term other) { return other.call->constant(number); }

template <class A, class B>
concept Terms = std::same_as<A, Term> || std::same_as<B, Term>;

template <class A, class B>
Term both(Loop::Op op, A a, B b) {
  const Term any = std::get<std::same_as<A, Term> ? 0 : 1>(std::pair(a, b));
  return any.call->apply(op, term_of(a, any), term_of(b, any));
}

// clang-format off
template <class A, class B> requires Terms<A, B> Term operator+(A a, B b) { return both(kAdd, a, b); }
template <class A, class B> requires Terms<A, B> Term operator-(A a, B b) { return both(kSubtract, a, b); }
template <class A, class B> requires Terms<A, B> Term operator*(A a, B b) { return both(kMultiply, a, b); }
template <class A, class B> requires Terms<A, B> Term operator/(A a, B b) { return both(kDivide, a, b); }
template <class A, class B> requires Terms<A, B> Term operator<(A a, B b) { return both(kLess, a, b); }
template <class A, class B> requires Terms<A, B> Term operator<=(A a, B b) { return both(kLessOrEqual, a, b); }
// clang-format on

Term of(Loop::Op op, Term x) { return x.call->apply(op, x); }
Term is_zero(Term x) { return both(kEqual, x, 0); }
template <class A, class B>
Term where(Term condition, A a, B b) {
  return condition.call->apply(kSelect, condition, term_of(a, condition), term_of(b, condition));
}
Term times(double factor, Term x) { return factor == 1 ? x : factor * x; }
Term square(Term x) { return x * x; }

template <Loop::Op Op>
Term unary(Call& in) {
  return of(Op, in[0]);
}
/// A third argument, such as a way to round, makes it another operator.
template <Loop::Op Op, int First = 0>
Term binary(Call& in) {
  return in.size() == 2 ? both(Op, in[First], in[1 - First]) : in.decline();
}
template <std::size_t Position>
Term argument(Call& in) {
  return in[Position];
}
template <int Value>
Term always(Call& in) {
  return in.constant(Value);
}

Term power(Call& in) {
  const double exponent = in.number(1);
  const Term x = in[0];
  if (exponent == 1 || exponent == 2) return exponent == 1 ? x : x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == -1 || exponent == -2) return 1 / (exponent == -1 ? x : x * x);
  return exponent == 0.5 ? of(kSqrt, x) : exponent == -0.5 ? 1 / of(kSqrt, x) : in.decline();
}

Term clamp(Call& in) {
  const Term above = in.has(1) ? both(kMax, in[0], in[1]) : in[0];
  return in.has(2) ? both(kMin, above, in[2]) : above;
}

/// From the nearer end, so that both ends are exact.
Term lerp(Call& in) {
  const auto [from, to, weight] = std::array{in[0], in[1], in[2]};
  const Term is_near = of(kAbs, weight) < 0.5;
  return where(is_near, from, to) + (where(is_near, weight, weight - 1) * (to - from));
}

constexpr double kRootOfTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

/// The approximate GELU is `x * (1 + this) / 2`.
Term gelu_gate(Term x) { return of(kTanh, kRootOfTwoOverPi * (x + (kGeluCubic * (x * x * x)))); }

Term gelu(Call& in) { return in.text(1) == "tanh" ? 0.5 * in[0] * (1 + gelu_gate(in[0])) : of(kGelu, in[0]); }

Term gelu_backward(Call& in) {
  const Term x = in[1];
  if (in.text(2) != "tanh") return in[0] * of(kGeluSlope, x);
  const Term gate = gelu_gate(x);
  const Term slope = (1 - square(gate)) * (kRootOfTwoOverPi / 2 * (1 + (3 * kGeluCubic * square(x))));
  return in[0] * ((0.5 * (1 + gate)) + (x * slope));
}

Term silu_backward(Call& in) {
  const Term gate = of(kSigmoid, in[1]);
  return in[0] * gate * (1 + (in[1] * (1 - gate)));
}

Term softplus(Call& in) {
  const Term scaled = times(in.number(1), in[0]);
  return where(in[2] < scaled, in[0], of(kLog1p, of(kExp, scaled)) / in.number(1));
}

Term softplus_backward(Call& in) {
  const Term scaled = times(in.number(2), in[1]);
  return where(in[3] < scaled, in[0], in[0] * of(kSigmoid, scaled));
}

Term elu(Call& in) {
  const Term half = of(kTanh, in.number(3) / 2 * in[0]);  // from which exp(x) - 1 comes without cancellation
  return where(0 < in[0], times(in.number(2), in[0]), 2 * in.number(1) * in.number(2) * half / (1 - half));
}

Term elu_backward(Call& in) {
  const double depth = in.number(1) * in.number(2);
  const bool has_result = in.number(4) != 0;
  const Term slope = has_result ? in[5] + depth : depth * of(kExp, times(in.number(3), in[5]));
  return in[0] * where(in[5] <= 0, times(in.number(3), slope), in[2]);
}

Term mse_loss_backward(Call& in) {
  const bool is_mean = in.number(3) == 1;
  return (is_mean ? 2.0 / static_cast<double>(in.elements(1)) : 2.0) * (in[1] - in[2]) * in[0];
}

struct Formula {
  enum class Kind : std::uint8_t {
    kArithmetic,
    /// Its result jumps where two arguments are equal.
    kCompares,
    /// It compares, and gives 0 or 1.
    kTruth,
    /// It gives one of its arguments, or 0 or 1.
    kCopies,
  };

  Term (*build)(Call&);
  Kind kind = Kind::kArithmetic;
};

const std::unordered_map<std::string_view, Formula>& table() {
  using enum Formula::Kind;
  static const std::unordered_map<std::string_view, Formula> kTable = {
      {"clone", {argument<0>, kCopies}},
      {"_to_copy", {argument<0>, kCopies}},
      {"copy", {argument<1>, kCopies}},
      {"fill", {argument<1>, kCopies}},
      {"full", {argument<1>, kCopies}},
      {"full_like", {argument<1>, kCopies}},
      {"scalar_tensor", {argument<0>, kCopies}},
      {"zero", {always<0>, kCopies}},
      {"zeros", {always<0>, kCopies}},
      {"zeros_like", {always<0>, kCopies}},
      {"new_zeros", {always<0>, kCopies}},
      {"ones", {always<1>, kCopies}},
      {"ones_like", {always<1>, kCopies}},
      {"where", {[](Call& in) { return where(in[0], in[1], in[2]); }, kCopies}},
      {"masked_fill", {[](Call& in) { return where(in[1], in[2], in[0]); }, kCopies}},

      {"add", {[](Call& in) { return in[0] + times(in.number(2), in[1]); }}},
      {"sub", {[](Call& in) { return in[0] - times(in.number(2), in[1]); }}},
      {"rsub", {[](Call& in) { return in[1] - times(in.number(2), in[0]); }}},
      {"mul", {binary<kMultiply>}},
      {"div", {binary<kDivide>}},
      {"addcmul", {[](Call& in) { return in[0] + (times(in.number(3), in[1]) * in[2]); }}},
      {"addcdiv", {[](Call& in) { return in[0] + (times(in.number(3), in[1]) / in[2]); }}},
      {"lerp", {lerp}},
      {"neg", {unary<kNegate>}},
      {"abs", {unary<kAbs>}},
      {"sgn", {[](Call& in) { return (0 < in[0]) - (in[0] < 0); }}},
      {"sign", {[](Call& in) { return (0 < in[0]) - (in[0] < 0); }}},
      {"reciprocal", {[](Call& in) { return 1 / in[0]; }}},
      {"sqrt", {unary<kSqrt>}},
      {"rsqrt", {[](Call& in) { return 1 / of(kSqrt, in[0]); }}},
      {"pow", {power}},
      {"exp", {unary<kExp>}},
      {"log", {unary<kLog>}},
      {"log1p", {unary<kLog1p>}},
      {"erf", {unary<kErf>}},
      {"minimum", {binary<kMin>}},
      {"maximum", {binary<kMax>}},
      {"clamp_min", {binary<kMax>}},
      {"clamp_max", {binary<kMin>}},
      {"clamp", {clamp}},

      {"lt", {binary<kLess>, kTruth}},
      {"le", {binary<kLessOrEqual>, kTruth}},
      {"gt", {binary<kLess, 1>, kTruth}},
      {"ge", {binary<kLessOrEqual, 1>, kTruth}},
      {"eq", {binary<kEqual>, kTruth}},
      {"ne", {[](Call& in) { return is_zero(both(kEqual, in[0], in[1])); }, kTruth}},
      {"logical_not", {[](Call& in) { return is_zero(in[0]); }, kTruth}},
      {"logical_and", {[](Call& in) { return is_zero(is_zero(in[0]) + is_zero(in[1])); }, kTruth}},
      {"logical_or", {[](Call& in) { return is_zero(is_zero(in[0]) * is_zero(in[1])); }, kTruth}},

      {"relu", {[](Call& in) { return both(kMax, in[0], 0); }}},
      {"threshold_backward", {[](Call& in) { return where(in[1] <= in[2], 0, in[0]); }, kCompares}},
      {"leaky_relu", {[](Call& in) { return where(0 < in[0], in[0], in[0] * in[1]); }}},
      {"leaky_relu_backward", {[](Call& in) { return where(0 < in[1], in[0], in[0] * in[2]); }}},
      {"elu", {elu}},
      {"elu_backward", {elu_backward}},
      {"hardtanh", {clamp}},
      {"hardtanh_backward", {[](Call& in) { return where((in[2] < in[1]) * (in[1] < in[3]), in[0], 0); }, kCompares}},
      {"sigmoid", {unary<kSigmoid>}},
      {"sigmoid_backward", {[](Call& in) { return in[0] * (1 - in[1]) * in[1]; }}},
      {"tanh", {unary<kTanh>}},
      {"tanh_backward", {[](Call& in) { return in[0] * (1 - square(in[1])); }}},
      {"silu", {[](Call& in) { return in[0] * of(kSigmoid, in[0]); }}},
      {"silu_backward", {silu_backward}},
      {"gelu", {gelu}},
      {"gelu_backward", {gelu_backward}},
      {"softplus", {softplus}},
      {"softplus_backward", {softplus_backward}},
      {"mse_loss_backward", {mse_loss_backward}},
  };
  return kTable;
}

bool pins_memory(const Node& node) {
  const auto position = node.op->schema().argumentIndexWithName("pin_memory");
  return position && node.arguments[*position].constant.toOptional<bool>().value_or(false);
}

}  // namespace
}  // namespace formulas

std::optional<Assignment> assignment_of(const Graph& graph, const Node& node) {
  using enum formulas::Formula::Kind;
  std::string_view name = aten_name(node);
  const bool is_in_place = name.ends_with('_');
  if (is_in_place) name.remove_suffix(1);
  const auto formula = formulas::table().find(name);
  if (formula == formulas::table().end() || has_out_argument(node.op->schema()) || formulas::pins_memory(node) ||
      node.results.size() != 1 || (node.results[0] == kNoValue) != is_in_place) {
    return std::nullopt;
  }
  const Operand target = is_in_place ? operand_at(node, 0) : Operand{node.results[0]};
  FormulaCall call(graph, node, target);
  const Term result = formula->second.build(call);
  const auto kind = formula->second.kind;
  const bool gives_truth = kind == kTruth || (kind == kCopies && call.reads_only_truth());
  if (graph.layout_of(target).dtype == at::kBool && !gives_truth) return std::nullopt;
  if ((kind == kCompares || kind == kTruth) && call.may_round_arguments()) return std::nullopt;
  return call.finish(result);
}

}  // namespace heddle::graph
