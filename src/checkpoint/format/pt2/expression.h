#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/pt2/arithmetic.h"

namespace heddle::checkpoint::pt2 {

/// `Symbol('s0')`, which has only a `symbol`; or an input, as in `L['batch']['ids'].size()[1]`.
struct Variable {
  std::string symbol = {};
  std::vector<std::string> path = {};
  std::optional<std::int64_t> dimension = {};
};

/// A formula in sizes. An archive has them in two of Python's notations: SymPy's calls, and operators.
class Expression {
 public:
  /// Gives a variable its position among the values that `evaluate` takes.
  using Locate = std::function<std::size_t(const Variable&)>;

  /// Throws `Damaged` if the text has anything but arithmetic.
  Expression(std::string_view text, const Locate& locate);

  [[nodiscard]] std::vector<std::size_t> variables() const;
  /// Empty if a variable has no value, or if the arithmetic fails.
  [[nodiscard]] std::optional<Number> evaluate(std::span<const std::optional<std::int64_t>> values) const;

 private:
  class Parser;

  /// In postfix order.
  struct Step {
    Number constant = {};
    std::optional<std::size_t> variable = {};
    const Function* function = nullptr;
    std::size_t arguments = 0;
  };

  std::vector<Step> steps_;
};

}  // namespace heddle::checkpoint::pt2
