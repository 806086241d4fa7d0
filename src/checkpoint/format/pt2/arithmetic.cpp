#include "checkpoint/format/pt2/arithmetic.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <string>

#include "base/lower_case.h"

namespace heddle::checkpoint::pt2 {
namespace {

void require_no_overflow(bool overflows) {
  if (overflows) throw std::domain_error("a size overflows");
}

bool are_whole(const Number& a, const Number& b) {
  return !std::holds_alternative<double>(a) && !std::holds_alternative<double>(b);
}

Number sum_of(const Number& a, const Number& b) {
  if (!are_whole(a, b)) return as_double(a) + as_double(b);
  std::int64_t result = 0;
  require_no_overflow(__builtin_add_overflow(as_integer(a), as_integer(b), &result));
  return result;
}

Number product_of(const Number& a, const Number& b) {
  if (!are_whole(a, b)) return as_double(a) * as_double(b);
  std::int64_t result = 0;
  require_no_overflow(__builtin_mul_overflow(as_integer(a), as_integer(b), &result));
  return result;
}

Number negative_of(const Number& a) { return product_of(a, std::int64_t{-1}); }

Number quotient_of(const Number& a, const Number& b) {
  if (!is_true(b)) throw std::domain_error("a size is divided by zero");
  return as_double(a) / as_double(b);
}

Number floored_quotient_of(const Number& a, const Number& b) {
  const double estimate = as_double(quotient_of(a, b));
  if (!are_whole(a, b)) return std::floor(estimate);
  const std::int64_t top = as_integer(a);
  const std::int64_t bottom = as_integer(b);
  if (bottom == -1) return negative_of(a);
  return (top / bottom) - (top % bottom != 0 && estimate < 0 ? 1 : 0);
}

Number remainder_of(const Number& a, const Number& b) {
  return sum_of(a, negative_of(product_of(floored_quotient_of(a, b), b)));
}

Number power_of(const Number& base, const Number& exponent) {
  if (!are_whole(base, exponent) || as_integer(exponent) < 0) return std::pow(as_double(base), as_double(exponent));
  Number result = std::int64_t{1};
  Number factor = base;
  for (std::int64_t rest = as_integer(exponent); rest > 0; rest /= 2) {
    if (rest % 2 == 1) result = product_of(result, factor);
    if (rest > 1) factor = product_of(factor, factor);
  }
  return result;
}

template <class Compare>
bool compared(const Number& a, const Number& b) {
  return are_whole(a, b) ? Compare()(as_integer(a), as_integer(b)) : Compare()(as_double(a), as_double(b));
}

template <class Combine>
Number bits_of(const Number& a, const Number& b) {
  const std::int64_t bits = Combine()(as_integer(a), as_integer(b));
  return std::holds_alternative<bool>(a) && std::holds_alternative<bool>(b) ? Number(bits != 0) : Number(bits);
}

template <auto Combine>
Number folded(Numbers x) {
  return std::accumulate(x.begin() + 1, x.end(), x[0], Combine);
}

constexpr Number kTwo = std::int64_t{2};

constexpr auto kFunctions = std::to_array<Function>({
    {"add", 0, folded<sum_of>},
    {"sub", 2, [](Numbers x) { return sum_of(x[0], negative_of(x[1])); }},
    {"mul", 0, folded<product_of>},
    {"truediv", 2, folded<quotient_of>},
    {"floordiv", 2, folded<floored_quotient_of>},
    {"mod", 2, folded<remainder_of>},
    {"pow", 2, folded<power_of>},
    {"neg", 1, [](Numbers x) { return negative_of(x[0]); }},
    {"pos", 1, [](Numbers x) { return x[0]; }},
    {"abs", 1, [](Numbers x) { return as_double(x[0]) < 0 ? negative_of(x[0]) : x[0]; }},
    {"lshift", 2, [](Numbers x) { return product_of(x[0], power_of(kTwo, x[1])); }},
    {"rshift", 2, [](Numbers x) { return floored_quotient_of(x[0], power_of(kTwo, x[1])); }},
    {"and", 0, folded<bits_of<std::bit_and<>>>},
    {"or", 0, folded<bits_of<std::bit_or<>>>},
    {"xor", 2, folded<bits_of<std::bit_xor<>>>},
    {"not", 1, [](Numbers x) { return Number(!is_true(x[0])); }},
    {"eq", 2, folded<compared<std::equal_to<>>>},
    {"ne", 2, folded<compared<std::not_equal_to<>>>},
    {"lt", 2, folded<compared<std::less<>>>},
    {"le", 2, folded<compared<std::less_equal<>>>},
    {"gt", 2, folded<compared<std::greater<>>>},
    {"ge", 2, folded<compared<std::greater_equal<>>>},
    {"min", 0, [](Numbers x) { return std::ranges::min(x, compared<std::less<>>); }},
    {"max", 0, [](Numbers x) { return std::ranges::max(x, compared<std::less<>>); }},
    {"ite", 3, [](Numbers x) { return is_true(x[0]) ? x[1] : x[2]; }},
    {"int", 1, [](Numbers x) { return Number(as_integer(x[0])); }},
    {"float", 1, [](Numbers x) { return Number(as_double(x[0])); }},
    {"floor", 1, [](Numbers x) { return Number(as_integer(std::floor(as_double(x[0])))); }},
    {"ceil", 1, [](Numbers x) { return Number(as_integer(std::ceil(as_double(x[0])))); }},
    {"round", 1, [](Numbers x) { return Number(as_integer(std::nearbyint(as_double(x[0])))); }},
    {"sqrt", 1, [](Numbers x) { return Number(std::sqrt(as_double(x[0]))); }},
});

constexpr auto kOtherNames = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"sum", "add"},
    {"integer", "int"},
    {"trunc", "int"},
    {"trunctoint", "int"},
    {"tofloat", "float"},
    {"rational", "truediv"},
    {"inttruediv", "truediv"},
    {"floattruediv", "truediv"},
    {"cleandiv", "floordiv"},
    {"pythonmod", "mod"},
    {"powbynatural", "pow"},
    {"floatpow", "pow"},
    {"floortoint", "floor"},
    {"ceiltoint", "ceil"},
    {"roundtoint", "round"},
});

}  // namespace

const Function* function_named(std::string_view name) {
  for (const std::string_view prefix : {"_operator.", "builtins.", "math.", "torch.", "_", "sym_"}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  if (name.ends_with('_')) name.remove_suffix(1);
  std::string plain = in_lower_case(std::string(name));
  for (const auto& [other, usual] : kOtherNames) {
    if (plain == other) plain = usual;
  }
  const auto* found = std::ranges::find(kFunctions, plain, &Function::name);
  return found == kFunctions.end() ? nullptr : found;
}

double as_double(const Number& number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

std::int64_t as_integer(const Number& number) {
  if (const auto* real = std::get_if<double>(&number)) require_no_overflow(!(std::abs(*real) < 0x1p63));
  return std::visit([](auto value) { return static_cast<std::int64_t>(value); }, number);
}

}  // namespace heddle::checkpoint::pt2
