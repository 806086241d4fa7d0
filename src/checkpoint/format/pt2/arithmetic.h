#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <variant>

/// Python's arithmetic on sizes, as an exported graph and its conditions use it.
namespace heddle::checkpoint::pt2 {

using Number = std::variant<bool, std::int64_t, double>;
using Numbers = std::span<const Number>;

struct Function {
  std::string_view name;
  /// 0 for one or more.
  std::size_t arity;
  /// Throws `std::domain_error` on overflow and on a division by zero.
  Number (*apply)(Numbers);

  [[nodiscard]] bool takes(std::size_t count) const { return arity == 0 ? count > 0 : count == arity; }
};

/// By its name in Python, PyTorch or SymPy, such as `_operator.floordiv`, `torch.sym_max` or `Mul`. Null if unknown.
const Function* function_named(std::string_view name);

double as_double(const Number& number);
/// Towards zero.
std::int64_t as_integer(const Number& number);
inline bool is_true(const Number& number) { return as_double(number) != 0; }

}  // namespace heddle::checkpoint::pt2
