#pragma once

#include <heddle/autocast.h>
#include <heddle/detail/tensor_tree.h>

#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

namespace heddle::detail {

class Group;
struct Runtime;

/// The thread's state while a model's method runs: autocast, the dtype of the tensors it creates, and batch norm.
class ForwardScope {
 public:
  explicit ForwardScope(const Runtime& runtime);
  ~ForwardScope();
  ForwardScope(const ForwardScope&) = delete;
  ForwardScope& operator=(const ForwardScope&) = delete;

  [[nodiscard]] bool casts_inputs() const;
  [[nodiscard]] at::Tensor cast_input(const at::Tensor& input) const;
  [[nodiscard]] at::Tensor cast_output(const at::Tensor& output) const;

  /// Throws if the method has read a sharded weight that was not gathered.
  void finish() const;
  /// Adds the figures and the remedies, if it is a lack of memory.
  void explain(c10::Error& error) const;

 private:
  const Runtime& runtime_;
  std::shared_ptr<void> timed_;  // null unless the job is profiled
  std::shared_ptr<void> gated_;  // null unless the pass may need the other ranks
  std::shared_ptr<void> warning_filter_;
  AutocastGuard autocast_;
  bool was_in_forward_;
  std::optional<c10::ScalarType> previous_default_dtype_;
  std::shared_ptr<Group> previous_batch_norm_group_;
};

/// Whether argument `Index` may be replaced by a cast copy. One that the method can write to may not.
template <std::size_t Index, class Method, class... Args, std::size_t... I>
consteval bool can_cast_input(std::index_sequence<I...> /*indices*/) {
  using Input = std::remove_cvref_t<std::tuple_element_t<Index, std::tuple<Args...>>>;
  if constexpr (!PlainLeaf<Input> && is_tensor_tree<Input>() && std::is_copy_constructible_v<Input>) {
    return std::is_invocable_v<Method, std::conditional_t<I == Index, Input, Args>...>;
  } else {
    return false;
  }
}

/// Lends a method that takes `Tensor&` a cast copy, and passes on whatever the method did to it.
class CastReference {
 public:
  CastReference(const ForwardScope& scope, at::Tensor& input);
  ~CastReference() noexcept(false);
  CastReference(const CastReference&) = delete;
  CastReference& operator=(const CastReference&) = delete;

  at::Tensor& get() { return lent_; }

 private:
  at::Tensor& input_;
  at::Tensor cast_;
  at::Tensor lent_;
  std::int64_t version_;
};

template <bool Copy, class Arg>
decltype(auto) cast_input(const ForwardScope& scope, Arg&& arg) {
  if constexpr (Copy) {
    return map_tensors(std::forward<Arg>(arg), [&](const at::Tensor& input) { return scope.cast_input(input); });
  } else if constexpr (std::same_as<Arg, at::Tensor&>) {
    return CastReference(scope, arg);
  } else {
    return std::forward<Arg>(arg);
  }
}

template <class Arg>
decltype(auto) as_argument(Arg&& arg) {
  if constexpr (std::same_as<Arg, CastReference>) {
    return arg.get();
  } else {
    return std::forward<Arg>(arg);
  }
}

/// The one path by which a set-up model runs.
template <class Method, class... Args>
auto run_forward(const Runtime& runtime, const Method& method, Args&&... args) {
  using Result = std::remove_cvref_t<std::invoke_result_t<const Method&, Args...>>;
  using Indices = std::index_sequence_for<Args...>;
  const ForwardScope scope(runtime);
  const auto run = [&]<std::size_t... I>(std::index_sequence<I...>) -> Result {
    if (!scope.casts_inputs()) return method(std::forward<Args>(args)...);
    return method(as_argument(
        cast_input<can_cast_input<I, const Method&, Args...>(Indices())>(scope, std::forward<Args>(args)))...);
  };
  try {
    if constexpr (std::is_void_v<Result>) {
      run(Indices());
      scope.finish();
    } else {
      auto outputs = map_tensors(run(Indices()), [&](const at::Tensor& output) { return scope.cast_output(output); });
      scope.finish();
      return outputs;
    }
  } catch (c10::Error& error) {
    scope.explain(error);
    throw;
  }
}

}  // namespace heddle::detail
