#pragma once

#include <heddle/detail/compiled_call.h>

#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

namespace heddle {

struct CompileOptions {
  /// Throws a `UsageError` if the function cannot be compiled, instead of running it as written.
  bool strict = false;
};

/// What `Fabric::compile` returns. Copies share the function and its plans. Call it from the thread that trains.
template <class Function>
class Compiled {
 public:
  /// Does what the function would. Tensors in the result have no autograd graph.
  template <class... Args>
    requires std::invocable<Function&, Args...>
  auto operator()(Args&&... args) const {
    using Result = std::remove_cvref_t<std::invoke_result_t<Function&, Args...>>;
    static_assert(!detail::kHoldsReferences<std::tuple<Result, std::decay_t<Args>...>>,
                  "A compiled function takes and returns values: use std::tuple or std::make_tuple, not std::tie.");
    const std::tuple<std::decay_t<Args>...> given(args...);
    const auto rehearse = [&](std::span<const at::Tensor> stand_ins) {
      return detail::rehearse<Result, Args...>(*function_, detail::with_tensors(given, stand_ins));
    };
    const auto outcome = detail::run_plan(*plans_, detail::flatten<std::tuple<Args&&...>>(given), rehearse);
    if (!outcome) return static_cast<Result>(std::invoke(*function_, std::forward<Args>(args)...));
    if constexpr (!std::is_void_v<Result>)
      return detail::with_tensors(*static_cast<const Result*>(outcome->skeleton.get()), outcome->tensors);
  }

  /// The plan of the last call as text, or why there is none.
  [[nodiscard]] std::string explain() const { return detail::explain(*plans_); }

 private:
  friend class Fabric;

  Compiled(Function function, std::shared_ptr<detail::Runtime> runtime, CompileOptions options, CallSite site)
      : function_(std::make_shared<Function>(std::move(function))),
        plans_(detail::make_plans(std::move(runtime), options.strict, site)) {}

  std::shared_ptr<Function> function_;
  std::shared_ptr<detail::Plans> plans_;
};

}  // namespace heddle
