#include "state/exported/trees.h"

#include <heddle/error.h>

#include <algorithm>

#include "state/exported/constants.h"

namespace heddle::exported {
namespace {

using SpecKind = pt2::TreeSpec::Kind;

template <class To, class From>
To same_kind(From kind) {
  return kind == From::kLeaf    ? To::kLeaf
         : kind == From::kTuple ? To::kTuple
         : kind == From::kList  ? To::kList
                                : To::kDict;
}

std::size_t count_leaves(const pt2::TreeSpec& spec) {
  std::size_t count = spec.kind == SpecKind::kLeaf ? 1 : 0;
  for (const pt2::TreeSpec& child : spec.children) count += count_leaves(child);
  return count;
}

void add_leaves(const pt2::TreeSpec& spec, const Tree& given, const std::string& name,
                std::vector<const Tree*>& leaves) {
  const auto refuse = [&](const std::string& expected) {
    throw UsageError(
        concat("[ExportedModule] \"", name, "\" is ", text_of(given), ", but was ", expected, " in the export."));
  };
  if (spec.kind == SpecKind::kLeaf)
    return given.kind == Tree::Kind::kLeaf ? leaves.push_back(&given) : refuse("one value");
  const std::string expected =
      spec.keys.empty() ? concat(spec.children.size(), " values") : concat("a dict of ", join(spec.keys));
  if (given.kind == Tree::Kind::kLeaf || given.children.size() != spec.children.size()) refuse(expected);
  for (std::size_t i = 0; i < spec.children.size(); ++i) {
    const std::string key = spec.keys.empty() ? std::to_string(i) : spec.keys[i];
    const std::size_t place = given.keys.empty() ? i : std::ranges::find(given.keys, key) - given.keys.begin();
    if (place == given.children.size()) refuse(expected);
    add_leaves(spec.children[i], given.children[place], concat(name, ".", key), leaves);
  }
}

Tree take_tree(const pt2::TreeSpec& spec, std::span<Tree>::iterator& leaf) {
  if (spec.kind == SpecKind::kLeaf) return std::move(*leaf++);
  Tree tree{.kind = same_kind<Tree::Kind>(spec.kind), .keys = spec.keys};
  for (const pt2::TreeSpec& child : spec.children) tree.children.push_back(take_tree(child, leaf));
  return tree;
}

}  // namespace

std::string text_of(const Tree& tree) {
  if (tree.kind == Tree::Kind::kLeaf) return tree.tensor.defined() ? "Tensor" : concat(tree.plain);
  std::vector<std::string> parts;
  parts.reserve(tree.children.size());
  for (std::size_t i = 0; i < tree.children.size(); ++i)
    parts.push_back((tree.keys.empty() ? "" : tree.keys[i] + ": ") + text_of(tree.children[i]));
  const char* brackets = tree.kind == Tree::Kind::kTuple ? "()" : tree.kind == Tree::Kind::kList ? "[]" : "{}";
  return brackets[0] + join(parts) + brackets[1];
}

Tree constant_leaf(const pt2::Argument& argument) {
  if (const auto* text = argument.as<std::string>()) return {.plain = *text};
  const auto number = scalar_in(argument);
  return number ? Tree{.plain = *number} : Tree();
}

std::vector<const Tree*> leaves_of_arguments(const pt2::Program& program, const std::vector<Tree>& arguments) {
  const pt2::TreeSpec& spec = program.arguments;
  std::vector<bool> leaf_is_fixed;
  for (std::size_t i = 0; i < program.inputs.size(); ++i) {
    if (program.inputs[i].role == pt2::Input::Role::kArgument)
      leaf_is_fixed.push_back(program.graph.inputs[i].as<pt2::Reference>() == nullptr);
  }
  std::vector<bool> is_fixed;
  for (std::size_t leaf = 0; const pt2::TreeSpec& child : spec.children) {
    is_fixed.push_back(child.kind == SpecKind::kLeaf && leaf_is_fixed[leaf]);
    leaf += count_leaves(child);
  }
  const bool has_all = arguments.size() == is_fixed.size();
  if (!has_all && std::ssize(arguments) != std::ranges::count(is_fixed, false)) {
    throw UsageError(concat("[ExportedModule] forward was given ", arguments.size(),
                            " arguments, but was exported with ", is_fixed.size(), ": ", join(spec.keys), "."));
  }
  std::vector<const Tree*> leaves;
  auto next = arguments.begin();
  for (std::size_t i = 0; i < is_fixed.size(); ++i)
    !has_all&& is_fixed[i] ? leaves.push_back(nullptr) : add_leaves(spec.children[i], *next++, spec.keys[i], leaves);
  return leaves;
}

Tree nested(const pt2::TreeSpec& spec, std::span<Tree> leaves) {
  auto next = leaves.begin();
  return take_tree(spec, next);
}

pt2::TreeSpec flattened(const Tree& tree, std::vector<const Tree*>& leaves) {
  if (tree.kind == Tree::Kind::kLeaf) leaves.push_back(&tree);
  pt2::TreeSpec spec{same_kind<SpecKind>(tree.kind), tree.keys};
  for (const Tree& child : tree.children) spec.children.push_back(flattened(child, leaves));
  return spec;
}

}  // namespace heddle::exported

namespace heddle::detail {

Tree tree_of_value(const c10::IValue& value) {
  if (value.isTensor()) return {.tensor = value.toTensor()};
  if (value.isNone() || value.isInt() || value.isDouble() || value.isBool() || value.isString())
    return {.plain = value};
  Tree tree{value.isTuple() ? Tree::Kind::kTuple : value.isList() ? Tree::Kind::kList : Tree::Kind::kDict};
  if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      tree.keys.push_back(entry.key().isString() ? entry.key().toStringRef() : concat(entry.key()));
      tree.children.push_back(tree_of_value(entry.value()));
    }
    return tree;
  }
  if (!value.isTuple() && !value.isList())
    throw UsageError(concat("A .pt2 file's model cannot take or return a value of the kind ", value.tagKind(), "."));
  for (const c10::IValue& element : value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef())
    tree.children.push_back(tree_of_value(element));
  return tree;
}

void require_result(bool fits, const Tree& tree, const char* wanted) {
  if (fits) return;
  throw UsageError(concat("[ExportedModule] The model returns ", exported::text_of(tree),
                          " where the program asks for ", wanted,
                          ". Name the result's type, as in forward<std::tuple<Tensor, Tensor>>(x) or ",
                          "forward<std::map<std::string, Tensor>>(x)."));
}

}  // namespace heddle::detail
