#pragma once

#include <c10/util/FunctionRef.h>
#include <heddle/call_site.h>
#include <heddle/detail/leaves.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

namespace heddle::detail {

class Plans;
struct Runtime;

/// Tensor trees, taken apart.
struct FlatTrees {
  std::vector<at::Tensor> tensors;
  /// All the rest, as bytes: types, lengths, keys, numbers and strings.
  std::string form;
  /// A struct has more than its `tensors` names, which `form` therefore lacks.
  bool is_incomplete = false;
};

/// What came of calling a function in a dry run.
struct Rehearsal {
  /// As the function left them.
  FlatTrees arguments;
  FlatTrees result = {};
  /// The result, with placeholders for its tensors.
  std::shared_ptr<const void> skeleton = {};
};

struct PlanOutcome {
  std::vector<at::Tensor> tensors;
  std::shared_ptr<const void> skeleton;
};

using Rehearse = c10::function_ref<Rehearsal(std::span<const at::Tensor> stand_ins)>;

std::shared_ptr<Plans> make_plans(std::shared_ptr<Runtime> runtime, bool strict, CallSite site);
/// Empty if the caller must run the function as written.
std::optional<PlanOutcome> run_plan(Plans& plans, FlatTrees arguments, Rehearse rehearse);
std::string explain(const Plans& plans);
const at::Tensor& placeholder_tensor();

struct Flattener {
  FlatTrees flat;

  void tensor(const at::Tensor& leaf) { flat.tensors.push_back(leaf); }
  void length(std::size_t count) { plain(count); }
  void unnamed_fields() { flat.is_incomplete = true; }
  void text(std::string_view leaf) {
    length(leaf.size());
    flat.form += leaf;
  }
  template <class T>
  void plain(const T& leaf) {
    if constexpr (std::same_as<T, std::string>) {
      text(leaf);
    } else {
      const auto wide = widen(leaf);
      flat.form.append(reinterpret_cast<const char*>(&wide), sizeof(wide));
    }
  }
  template <class Key>
  void key(const Key& key) {
    static_assert(PlainLeaf<Key>, "A compiled function's maps must have numbers or strings as keys.");
    plain(key);
  }
};

template <class T>
concept TextView = std::same_as<T, const char*> || std::same_as<T, std::string_view>;
/// An argument that is no tensor tree, but is as easy to compare.
template <class T>
concept LoneLeaf = TextView<T> || std::same_as<T, std::nullopt_t> || std::same_as<T, c10::Device>;

template <class T>
inline constexpr bool kHoldsReferences = false;
template <class... Parts>
inline constexpr bool kHoldsReferences<std::tuple<Parts...>> =
    ((std::is_reference_v<Parts> || kHoldsReferences<Parts>) || ...);
template <class First, class Second>
inline constexpr bool kHoldsReferences<std::pair<First, Second>> = kHoldsReferences<std::tuple<First, Second>>;

/// Its address tells one signature from another.
template <class Signature>
inline char signature_tag = 0;

template <class Signature, class... Trees>
FlatTrees flatten(std::tuple<Trees...> trees) {
  Flattener flattener;
  flattener.plain(reinterpret_cast<std::uintptr_t>(&signature_tag<Signature>));
  const auto visit = [&]<class Tree>(Tree& tree) {
    if constexpr (TextView<Tree>) {
      flattener.text(tree);
    } else if constexpr (std::same_as<Tree, c10::Device>) {
      flattener.text(tree.str());
    } else if constexpr (!LoneLeaf<Tree>) {
      visit_leaves(tree, flattener);
    }
  };
  std::apply([&](auto&... each) { (visit(each), ...); }, trees);
  return std::move(flattener.flat);
}

/// A tree, or a tuple of arguments, with its tensors replaced in order.
template <class T>
T with_tensors(T tree, std::span<const at::Tensor> tensors) {
  auto next = tensors.begin();
  const auto take = [&](const at::Tensor& /*old*/) { return *next++; };
  const auto visit = [&]<class Tree>(Tree& part) {
    if constexpr (!LoneLeaf<Tree>) part = map_tensors(std::move(part), take);
  };
  if constexpr (kIsInstance<T, std::tuple>) {
    std::apply([&](auto&... each) { (visit(each), ...); }, tree);
  } else {
    visit(tree);
  }
  return tree;
}

/// Passes `stand_in` as its original was passed, without giving it away.
template <class Arg, class T>
decltype(auto) pass_like(T& stand_in) {
  if constexpr (!std::is_lvalue_reference_v<Arg> || !std::same_as<std::remove_cvref_t<Arg>, T>) {
    return T(stand_in);
  } else {
    return static_cast<Arg>(stand_in);
  }
}

template <class Result, class... Args, class Function>
Rehearsal rehearse(Function& function, std::tuple<std::decay_t<Args>...> stand_ins) {
  const auto call = [&](auto&... each) -> Result { return std::invoke(function, pass_like<Args>(each)...); };
  if constexpr (std::is_void_v<Result>) {
    std::apply(call, stand_ins);
    return {flatten<std::tuple<Args&&...>>(stand_ins)};
  } else {
    const Result result = std::apply(call, stand_ins);
    return {flatten<std::tuple<Args&&...>>(stand_ins), flatten<Result>(std::tuple<Result>(result)),
            std::make_shared<Result>(map_tensors(result, [](const at::Tensor&) { return placeholder_tensor(); }))};
  }
}

}  // namespace heddle::detail
