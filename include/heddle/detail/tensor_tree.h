#pragma once

#include <ATen/core/Tensor.h>
#include <torch/data/example.h>
#include <torch/ordered_dict.h>

#include <algorithm>
#include <array>
#include <concepts>
#include <optional>
#include <ranges>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace heddle::detail {

template <class T, template <class...> class Template>
inline constexpr bool kIsInstance = false;
template <template <class...> class Template, class... Args>
inline constexpr bool kIsInstance<Template<Args...>, Template> = true;

template <class T>
concept PlainLeaf = std::is_arithmetic_v<T> || std::is_enum_v<T> || std::same_as<T, std::string>;

template <class T>
concept NamesItsTensors = requires(T& value) { tensors(value); };

template <class T>
concept ExampleLike =
    requires {
      typename T::DataType;
      typename T::TargetType;
    } && std::derived_from<T, torch::data::Example<typename T::DataType, typename T::TargetType>> &&
    // A struct that adds members must name its tensors.
    sizeof(T) == sizeof(torch::data::Example<typename T::DataType, typename T::TargetType>);

template <class T>
concept PackedSequenceLike = requires(const T& packed) {
  T(packed.data(), packed.batch_sizes(), packed.sorted_indices(), packed.unsorted_indices());
};

template <class T>
concept MapLike = std::ranges::range<T> && requires {
  typename T::key_type;
  typename T::mapped_type;
};

/// A container that owns its elements, so that changing a copy leaves the original alone.
template <class T>
concept SequenceLike = std::ranges::range<T> && !std::ranges::view<T> &&
                       (std::same_as<T, std::vector<bool>> ||
                        (std::same_as<std::ranges::range_reference_t<T&>, std::ranges::range_value_t<T>&> &&
                         std::same_as<std::ranges::range_reference_t<const T&>, const std::ranges::range_value_t<T>&>));

template <class T>
concept TupleLike = kIsInstance<T, std::tuple> || kIsInstance<T, std::pair>;

/// Whether `visit_leaves` can walk a `T`. A struct that names its tensors is taken at its word, as it may be recursive.
template <class T>
consteval bool is_tensor_tree() {
  if constexpr (std::same_as<T, at::Tensor> || PlainLeaf<T> || NamesItsTensors<T> || PackedSequenceLike<T>) {
    return true;
  } else if constexpr (ExampleLike<T>) {
    return is_tensor_tree<typename T::DataType>() &&
           (std::is_void_v<typename T::TargetType> || is_tensor_tree<typename T::TargetType>());
  } else if constexpr (kIsInstance<T, torch::OrderedDict>) {
    return is_tensor_tree<std::remove_cvref_t<decltype(std::declval<T&>().front().value())>>();
  } else if constexpr (MapLike<T>) {
    return is_tensor_tree<typename T::mapped_type>();
  } else if constexpr (kIsInstance<T, std::optional> || SequenceLike<T>) {
    return is_tensor_tree<typename T::value_type>();
  } else if constexpr (TupleLike<T>) {
    return []<std::size_t... I>(std::index_sequence<I...>) {
      return (is_tensor_tree<std::tuple_element_t<I, T>>() && ...);
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    return false;
  }
}

/// Calls `visitor.tensor` on every defined tensor, `visitor.plain` on every number, enum and string, and
/// `visitor.key` before each entry of a map. If it has a `length`, that is told how many parts each thing has that
/// could have had another number of them. Equal trees are walked in the same order in every process.
template <class T, class Visitor>
void visit_leaves(T& tree, Visitor& visitor) {
  const auto visit_all = [&](auto&... parts) { (visit_leaves(parts, visitor), ...); };
  if constexpr (requires { visitor.length(0); }) {
    if constexpr (std::same_as<T, at::Tensor>) {
      visitor.length(tree.defined() ? 1 : 0);
    } else if constexpr (kIsInstance<T, std::optional>) {
      visitor.length(tree ? 1 : 0);
    } else if constexpr (std::ranges::range<T> && !PlainLeaf<T> && !NamesItsTensors<T>) {
      visitor.length(std::ranges::distance(tree));
    }
  }
  if constexpr (std::same_as<T, at::Tensor>) {
    if (tree.defined()) visitor.tensor(tree);
  } else if constexpr (PlainLeaf<T>) {
    visitor.plain(tree);
  } else if constexpr (NamesItsTensors<T>) {
    auto parts = tensors(tree);
    static_assert([]<class... Parts>(std::tuple<Parts...>*) { return (std::is_lvalue_reference_v<Parts> && ...); }(
                      static_cast<decltype(parts)*>(nullptr)),
                  "tensors(value) must return references: use std::tie, not std::make_tuple.");
    if constexpr (requires { visitor.unnamed_fields(); }) {
      const auto named_bytes = std::apply([](const auto&... part) { return (sizeof(part) + ... + 0); }, parts);
      if (sizeof(T) >= named_bytes + alignof(T)) visitor.unnamed_fields();
    }
    std::apply(visit_all, parts);
  } else if constexpr (PackedSequenceLike<T>) {
    // The batch sizes must stay on the CPU.
    std::array parts = {tree.data(), tree.sorted_indices(), tree.unsorted_indices()};
    visit_leaves(parts, visitor);
    tree = T(parts[0], tree.batch_sizes(), parts[1], parts[2]);
  } else if constexpr (ExampleLike<T>) {
    visit_leaves(tree.data, visitor);
    if constexpr (!std::is_void_v<typename T::TargetType>) visit_leaves(tree.target, visitor);
  } else if constexpr (kIsInstance<T, torch::OrderedDict>) {
    for (auto& item : tree) {
      visitor.key(item.key());
      visit_leaves(item.value(), visitor);
    }
  } else if constexpr (MapLike<T>) {
    std::vector<typename T::value_type*> entries;
    entries.reserve(tree.size());
    for (auto& entry : tree) entries.push_back(&entry);
    if constexpr (std::totally_ordered<typename T::key_type>) {
      std::stable_sort(entries.begin(), entries.end(), [](auto* a, auto* b) { return a->first < b->first; });
    }
    for (auto* entry : entries) {
      visitor.key(entry->first);
      visit_leaves(entry->second, visitor);
    }
  } else if constexpr (kIsInstance<T, std::optional>) {
    if (tree) visit_leaves(*tree, visitor);
  } else if constexpr (std::same_as<T, std::vector<bool>>) {
    for (auto bit : tree) {
      bool value = bit;
      visitor.plain(value);
      bit = value;
    }
  } else if constexpr (SequenceLike<T>) {
    for (auto& element : tree) visit_leaves(element, visitor);
  } else if constexpr (TupleLike<T>) {
    std::apply(visit_all, tree);
  } else {
    static_assert(sizeof(T) == 0,
                  "Heddle cannot find the tensors in this type. Name them in one line, in the type's namespace: "
                  "inline auto tensors(MyStruct& s) { return std::tie(s.first, s.second); }");
  }
}

template <class Function>
struct TensorMapper {
  const Function& function;
  void tensor(at::Tensor& leaf) { leaf = function(leaf); }
  void plain(const auto& /*leaf*/) {}
  void key(const auto& /*key*/) {}
};

/// Returns `tree` with every defined tensor replaced by `function(tensor)`.
template <class T, class Function>
T map_tensors(T tree, const Function& function) {
  TensorMapper<Function> mapper{function};
  visit_leaves(tree, mapper);
  return tree;
}

}  // namespace heddle::detail
