#include "checkpoint/format/pt2/expression.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <locale>
#include <sstream>
#include <stdexcept>

#include "checkpoint/format/contents.h"

namespace heddle::checkpoint::pt2 {
namespace {

struct Infix {
  std::string_view token;
  std::string_view function;
  int precedence;
};

constexpr int kNotPrecedence = 3;
constexpr int kSignPrecedence = 11;
/// Python's, with each token before those that it starts with.
constexpr auto kInfixes = std::to_array<Infix>(
    {{"or ", "or", 1},  {"and ", "and", 2}, {"<<", "lshift", 8},    {">>", "rshift", 8},  {"==", "eq", 4},
     {"!=", "ne", 4},   {"<=", "le", 4},    {">=", "ge", 4},        {"<", "lt", 4},       {">", "gt", 4},
     {"|", "or", 5},    {"^", "xor", 6},    {"&", "and", 7},        {"+", "add", 9},      {"-", "sub", 9},
     {"**", "pow", 12}, {"*", "mul", 10},   {"//", "floordiv", 10}, {"/", "truediv", 10}, {"%", "mod", 10}});

bool is_digit(unsigned char letter) { return std::isdigit(letter) != 0; }
bool is_in_word(unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; }

}  // namespace

class Expression::Parser {
 public:
  Parser(std::string_view text, const Locate& locate, std::vector<Step>& steps)
      : rest_(text), locate_(locate), steps_(steps) {}

  void parse_all() {
    parse(0, 0);
    if (!rest_.empty()) fail();
  }

 private:
  static constexpr int kMostDepth = 200;

  [[noreturn]] void fail() const { malformed("a formula cannot be read from \"", rest_.substr(0, 40), "\""); }

  bool sees(std::string_view token) {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    return rest_.starts_with(token);
  }

  bool accept(std::string_view token) {
    if (!sees(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail();
  }

  template <class Belongs>
  std::string take_while(const Belongs& belongs) {
    std::string taken(rest_.begin(), std::ranges::find_if_not(rest_, belongs));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string take_until(char end) {
    std::string taken = take_while([end](char letter) { return letter != end; });
    expect({&end, 1});
    return taken;
  }

  void call(std::string_view name, std::size_t arguments) {
    const Function* function = function_named(name);
    if (function == nullptr || !function->takes(arguments)) malformed("a formula calls ", name.substr(0, 40));
    steps_.push_back({.function = function, .arguments = arguments});
  }

  void parse(int least_precedence, int depth) {
    if (depth > kMostDepth) malformed("a formula nests deeper than ", kMostDepth, " levels");
    parse_operand(depth);
    while (true) {
      const auto* infix = std::ranges::find_if(kInfixes, [&](const Infix& each) { return sees(each.token); });
      if (infix == kInfixes.end() || infix->precedence < least_precedence) return;
      expect(infix->token);
      parse(infix->token == "**" ? kSignPrecedence : infix->precedence + 1, depth + 1);
      call(infix->function, 2);
    }
  }

  void parse_operand(int depth) {
    if (accept("not ")) {
      parse(kNotPrecedence, depth + 1);
      call("not", 1);
    } else if (accept("-")) {
      parse(kSignPrecedence, depth + 1);
      call("neg", 1);
    } else if (accept("(")) {
      parse(0, depth + 1);
      expect(")");
    } else if (accept("Symbol('")) {
      steps_.push_back({.variable = locate_({.symbol = take_until('\'')})});
      take_until(')');  // what SymPy may assume of it
    } else if (sees("L[")) {
      steps_.push_back({.variable = locate_(parse_input())});
    } else if (!rest_.empty() && is_digit(rest_[0])) {
      steps_.push_back({.constant = parse_number()});
    } else {
      parse_call(depth);
    }
  }

  void parse_call(int depth) {
    const std::string name = take_while([](char letter) { return is_in_word(letter) || letter == '.'; });
    if (name == "True" || name == "False") return steps_.push_back({.constant = name == "True"});
    expect("(");
    std::size_t arguments = 0;
    do {
      parse(0, depth + 1);
      ++arguments;
    } while (accept(","));
    expect(")");
    call(name, arguments);
  }

  Number parse_number() {
    const std::string text = take_while([previous = ' '](char letter) mutable {
      return std::exchange(previous, letter) == 'e' || is_digit(letter) || letter == '.' || letter == 'e';
    });
    std::istringstream stream(text);
    stream.imbue(std::locale::classic());
    Number number = std::ranges::all_of(text, is_digit) ? Number(std::int64_t{0}) : Number(0.0);
    std::visit([&](auto& value) { stream >> value; }, number);
    if (stream.fail()) fail();
    return number;
  }

  Variable parse_input() {
    expect("L");
    Variable input;
    while (!input.dimension) {
      if (accept(".size()[")) {
        input.dimension = as_integer(parse_number());
        expect("]");
      } else if (accept("['")) {
        input.path.push_back(take_until('\''));
        expect("]");
      } else if (accept("[")) {
        input.path.push_back(take_until(']'));
      } else if (accept(".")) {
        input.path.push_back(take_while(is_in_word));
      } else {
        break;
      }
    }
    return input;
  }

  std::string_view rest_;
  const Locate& locate_;
  std::vector<Step>& steps_;
};

Expression::Expression(std::string_view text, const Locate& locate) try {
  Parser(text, locate, steps_).parse_all();
} catch (const std::domain_error& error) {
  malformed("in a formula, ", error.what());
}

std::vector<std::size_t> Expression::variables() const {
  std::vector<std::size_t> positions;
  for (const Step& step : steps_) {
    if (step.variable) positions.push_back(*step.variable);
  }
  return positions;
}

std::optional<Number> Expression::evaluate(std::span<const std::optional<std::int64_t>> values) const try {
  std::vector<Number> stack;
  for (const Step& step : steps_) {
    if (step.variable && !values[*step.variable]) return {};
    const Number result = step.function   ? step.function->apply(std::span(stack).last(step.arguments))
                          : step.variable ? Number(*values[*step.variable])
                                          : step.constant;
    stack.resize(stack.size() - step.arguments);
    stack.push_back(result);
  }
  return stack.back();
} catch (const std::domain_error&) {
  return {};
}

}  // namespace heddle::checkpoint::pt2
