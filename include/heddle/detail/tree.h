#pragma once

#include <ATen/core/ivalue.h>
#include <heddle/detail/tensor_tree.h>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace heddle::detail {

/// Values in the shape that Python would give them, which only a .pt2 file knows.
struct Tree {
  enum class Kind : std::uint8_t { kLeaf, kTuple, kList, kDict };

  Kind kind = Kind::kLeaf;
  at::Tensor tensor = {};
  /// What a leaf without a tensor is: a number, a string or None.
  c10::IValue plain = {};
  std::vector<std::string> keys = {};
  std::vector<Tree> children = {};
};

inline auto tensors(Tree& tree) { return std::tie(tree.tensor, tree.children); }

Tree tree_of_value(const c10::IValue& value);
/// Throws a `UsageError` that shows the tree, and what it should have been, unless it `fits`.
void require_result(bool fits, const Tree& tree, const char* wanted);

template <class T>
Tree to_tree(const T& value);

template <class Key>
std::string key_text(const Key& key) {
  if constexpr (std::is_convertible_v<Key, std::string>) {
    return key;
  } else {
    return std::to_string(static_cast<std::int64_t>(key));
  }
}

template <class Map>
Tree dict_of(const Map& map) {
  std::vector<const typename Map::value_type*> entries;
  entries.reserve(map.size());
  for (const auto& entry : map) entries.push_back(&entry);
  std::stable_sort(entries.begin(), entries.end(), [](auto* a, auto* b) { return a->first < b->first; });
  Tree dict{Tree::Kind::kDict};
  for (const auto* entry : entries) {
    dict.keys.push_back(key_text(entry->first));
    dict.children.push_back(to_tree(entry->second));
  }
  return dict;
}

/// The tensors of a tensor tree come in the order of `visit_leaves`.
template <class T>
Tree to_tree(const T& value) {
  const auto tuple_of = [](const auto&... parts) {
    return Tree{.kind = Tree::Kind::kTuple, .children = {to_tree(parts)...}};
  };
  if constexpr (std::same_as<T, Tree>) {
    return value;
  } else if constexpr (std::same_as<T, at::Tensor>) {
    return {.tensor = value};
  } else if constexpr (std::is_enum_v<T> || (std::is_integral_v<T> && !std::same_as<T, bool>)) {
    return {.plain = static_cast<std::int64_t>(value)};
  } else if constexpr (NamesItsTensors<T>) {
    T copy = value;
    return std::apply(tuple_of, tensors(copy));
  } else if constexpr (ExampleLike<T>) {
    if constexpr (std::is_void_v<typename T::TargetType>) {
      return to_tree(value.data);
    } else {
      return tuple_of(value.data, value.target);
    }
  } else if constexpr (kIsInstance<T, torch::OrderedDict>) {
    Tree dict{Tree::Kind::kDict};
    for (const auto& item : value) {
      dict.keys.push_back(key_text(item.key()));
      dict.children.push_back(to_tree(item.value()));
    }
    return dict;
  } else if constexpr (kIsInstance<T, std::optional>) {
    return value ? to_tree(*value) : Tree();
  } else if constexpr (TupleLike<T>) {
    return std::apply(tuple_of, value);
  } else if constexpr (std::is_convertible_v<const T&, std::string> || !is_tensor_tree<T>() || PlainLeaf<T>) {
    return tree_of_value(value);
  } else if constexpr (MapLike<T>) {
    return dict_of(value);
  } else {
    Tree list{Tree::Kind::kList};
    for (const typename T::value_type& element : value) list.children.push_back(to_tree(element));
    return list;
  }
}

/// A dict may be taken as a tuple or a vector, a tree with one leaf as that leaf, and a leaf as a vector.
template <class T>
T from_tree(Tree tree) {
  if constexpr (std::same_as<T, Tree>) {
    return tree;
  } else if constexpr (kIsInstance<T, std::optional>) {
    if (tree.kind == Tree::Kind::kLeaf && !tree.tensor.defined() && tree.plain.isNone()) return {};
    return from_tree<typename T::value_type>(std::move(tree));
  } else if constexpr (std::same_as<T, at::Tensor> || PlainLeaf<T>) {
    if (tree.children.size() == 1) return from_tree<T>(std::move(tree.children[0]));
    if constexpr (std::same_as<T, at::Tensor>) {
      require_result(tree.kind == Tree::Kind::kLeaf && tree.plain.isNone(), tree, "one tensor");
      return std::move(tree.tensor);
    } else if constexpr (std::same_as<T, std::string>) {
      require_result(tree.plain.isString(), tree, "a string");
      return tree.plain.toStringRef();
    } else {
      require_result(tree.plain.isScalar(), tree, "a number");
      return tree.plain.toScalar().to<T>();
    }
  } else if constexpr (TupleLike<T>) {
    require_result(tree.children.size() == std::tuple_size_v<T>, tree, "a tuple of another size");
    return [&]<std::size_t... I>(std::index_sequence<I...>) {
      return T{from_tree<std::tuple_element_t<I, T>>(std::move(tree.children[I]))...};
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else if constexpr (MapLike<T> || kIsInstance<T, torch::OrderedDict>) {
    require_result(tree.kind == Tree::Kind::kDict, tree, "a map");
    T map;
    for (std::size_t i = 0; i < tree.keys.size(); ++i) {
      if constexpr (MapLike<T>) {
        map.emplace(tree.keys[i], from_tree<typename T::mapped_type>(std::move(tree.children[i])));
      } else {
        using Value = std::remove_cvref_t<decltype(map.front().value())>;
        map.insert(tree.keys[i], from_tree<Value>(std::move(tree.children[i])));
      }
    }
    return map;
  } else {
    T list;
    if (tree.kind == Tree::Kind::kLeaf) return {from_tree<typename T::value_type>(std::move(tree))};
    std::transform(tree.children.begin(), tree.children.end(), std::back_inserter(list),
                   [](Tree& child) { return from_tree<typename T::value_type>(std::move(child)); });
    return list;
  }
}

}  // namespace heddle::detail
