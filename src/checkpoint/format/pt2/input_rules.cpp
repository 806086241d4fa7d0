#include "checkpoint/format/pt2/input_rules.h"

#include <algorithm>
#include <cctype>
#include <map>

namespace heddle::checkpoint::pt2 {
namespace {

/// Conditions and the signature spell one path in several ways: `L['args'][0]` is the argument `args_0`.
std::string plain_path(std::string path) {
  std::ranges::replace_if(path, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '_');
  return path;
}

/// Gives the formula's one unknown symbol the value for which it is `size`. Python allows only `a * symbol + b`.
void solve(const Expression& formula, std::int64_t size, std::size_t symbol,
           std::vector<std::optional<std::int64_t>>& values) {
  const auto at = [&](std::int64_t guess) {
    values[symbol] = guess;
    return as_double(formula.evaluate(values).value_or(false));
  };
  const double base = at(0);
  const double guess = (static_cast<double>(size) - base) / (at(1) - base);
  values[symbol] = std::abs(guess) < 0x1p62 ? static_cast<std::int64_t>(guess) : 0;
}

}  // namespace

InputRules::InputRules(const Program& program) {
  std::size_t input = 0;
  name_leaves(program.arguments, "", program, input);
  for (std::size_t leaf = 0; leaf < leaves_.size(); ++leaf) {
    for (std::size_t index = 0; leaves_[leaf].form && index < leaves_[leaf].form->sizes.size(); ++index)
      dimensions_.push_back({leaf, index, {}});
  }
  std::map<std::string, std::size_t> places;
  const auto locate = [&](const Variable& variable) {
    const auto [place, is_new] = places.emplace(variable.symbol, symbols_.size());
    const auto range = program.ranges.find(variable.symbol);
    if (is_new) symbols_.push_back({variable.symbol, range != program.ranges.end() ? range->second : Range()});
    return dimensions_.size() + place->second;
  };
  for (Dimension& dimension : dimensions_) {
    const Size& size = leaves_[dimension.leaf].form->sizes[dimension.index];
    if (const auto* formula = std::get_if<std::string>(&size)) dimension.formula.emplace(*formula, locate);
  }
  add_guards(program);
}

void InputRules::name_leaves(const TreeSpec& tree, const std::string& name, const Program& program,
                             std::size_t& input) {
  if (name.size() > kMostNameBytes) malformed("an argument's name has more than ", kMostNameBytes, " bytes");
  for (std::size_t i = 0; i < tree.children.size(); ++i) {
    const std::string key = tree.keys.empty() ? std::to_string(i) : tree.keys[i];
    name_leaves(tree.children[i], name.empty() ? key : concat(name, ".", key), program, input);
  }
  if (tree.kind != TreeSpec::Kind::kLeaf) return;
  while (program.inputs[input].role != Input::Role::kArgument) ++input;
  const ValueForm* form = nullptr;
  if (const auto* reference = program.graph.inputs[input].as<Reference>()) {
    const auto found = program.graph.forms.find(reference->name);
    if (found == program.graph.forms.end() || (found->second.dtype != nullptr) != reference->is_tensor)
      malformed("it does not describe its input \"", name, "\"");
    form = &found->second;
  }
  leaves_.push_back({name, input++, form});
}

void InputRules::add_guards(const Program& program) {
  std::map<std::pair<std::string, std::int64_t>, std::size_t> places;
  for (std::size_t position = 0; position < dimensions_.size(); ++position) {
    const auto& [leaf, index, formula] = dimensions_[position];
    const std::string own = plain_path(leaves_[leaf].name);
    const std::string& placeholder = program.graph.inputs[leaves_[leaf].input].as<Reference>()->name;
    for (const std::string& name : {own, placeholder, "kwargs_" + own, concat("flat_args_", leaf)})
      places.emplace(std::pair(name, index), position);
  }
  const auto locate = [&](const Variable& variable) {
    const auto place = places.find({plain_path(join(variable.path, "_")), variable.dimension.value_or(0)});
    if (place == places.end()) malformed("a condition names an unknown input");
    return place->second;
  };
  for (const std::string& text : program.guards) {
    // An operator that needs certain strides checks them itself.
    if (text.find(".stride()") != std::string::npos || text.find(".storage_offset()") != std::string::npos) continue;
    try {
      guards_.push_back({text, Expression(text, locate)});
    } catch (const Damaged&) {
      unchecked_.push_back(text);
    }
  }
}

std::string InputRules::name_of(const Dimension& dimension) const {
  const ArgumentLeaf& leaf = leaves_[dimension.leaf];
  return concat(leaf.form->dtype ? concat("dimension ", dimension.index, " of ") : "", '"', leaf.name, '"');
}

std::optional<std::string> InputRules::problem_with(std::size_t position, Values& values,
                                                    std::vector<std::size_t>& sources) const {
  const Dimension& dimension = dimensions_[position];
  const std::int64_t size = *values[position];
  const auto problem = [&](const auto&... rule) { return concat(name_of(dimension), " is ", size, ", but ", rule...); };
  if (!dimension.formula) {
    const auto fixed = std::get<std::int64_t>(leaves_[dimension.leaf].form->sizes[dimension.index]);
    return size == fixed ? std::nullopt : std::optional(problem("the export fixed it at ", fixed));
  }
  const std::vector<std::size_t> symbols = dimension.formula->variables();
  const auto unknown = std::ranges::find_if(symbols, [&](std::size_t symbol) { return !values[symbol]; });
  if (unknown != symbols.end()) {
    // The conditions cover a size that is made of several others.
    if (std::ranges::any_of(symbols, [&](std::size_t symbol) { return symbol != *unknown; })) return {};
    solve(*dimension.formula, size, *unknown, values);
    sources[*unknown] = position;
  }
  if (const auto expected = dimension.formula->evaluate(values); expected != Number(size)) {
    if (symbols.empty() || unknown != symbols.end() || !expected) return problem("the export allows no such size");
    return problem("must be ", as_double(*expected), " to fit ", name_of(dimensions_[sources[symbols[0]]]));
  }
  if (unknown == symbols.end()) return {};
  const auto size_at = [&](std::int64_t bound) {
    values[*unknown] = bound;
    return as_double(dimension.formula->evaluate(values).value_or(bound));
  };
  // The export takes every size for at least 2. As in Python, its graph may be run with 0 and 1 too.
  const auto [least, most] = symbols_[*unknown - dimensions_.size()].range;
  if (least > 2 && values[*unknown] < least) return problem("the export needs at least ", size_at(*least));
  if (most && values[*unknown] > most) return problem("the export allows at most ", size_at(*most));
  return {};
}

std::optional<std::string> InputRules::problem_with(std::span<const Shape> shapes) const {
  Values values;
  for (std::size_t leaf = 0; leaf < leaves_.size(); ++leaf) {
    const std::size_t expected = leaves_[leaf].form ? leaves_[leaf].form->sizes.size() : 0;
    if (shapes[leaf].size() != expected) {
      return concat('"', leaves_[leaf].name, "\" has the shape ", text_of(shapes[leaf]), ", but had ", expected,
                    " dimensions in the export");
    }
    values.insert(values.end(), shapes[leaf].begin(), shapes[leaf].end());
  }
  values.resize(values.size() + symbols_.size());
  std::vector<std::size_t> sources(values.size());
  for (std::size_t position = 0; position < dimensions_.size(); ++position) {
    if (auto problem = problem_with(position, values, sources)) return problem;
  }
  for (const Guard& guard : guards_) {
    if (is_true(guard.condition.evaluate(values).value_or(false))) continue;
    std::vector<std::size_t> positions = guard.condition.variables();
    std::ranges::sort(positions);
    positions.erase(std::ranges::unique(positions).begin(), positions.end());
    std::vector<std::string> sizes;
    sizes.reserve(positions.size());
    for (const std::size_t position : positions)
      sizes.push_back(concat(name_of(dimensions_[position]), " is ", *values[position]));
    return concat(join(sizes, " and "), ", but the export holds only if ", guard.text);
  }
  return {};
}

}  // namespace heddle::checkpoint::pt2
