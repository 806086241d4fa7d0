#pragma once

#include <heddle/detail/braced_forward.h>
#include <heddle/detail/forward.h>
#include <heddle/detail/python_module.h>
#include <torch/nn/module.h>

#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace heddle {
namespace detail {

/// Gives `torch::save` and `torch::load` of a set-up model one short error, in place of a list of every `<<` there is.
/// These take a base class, so that an operator which the program has written for the model is the better match.
struct RefusesArchives {
  template <std::same_as<torch::serialize::OutputArchive> Output>
  friend Output& operator<<(Output& archive, const RefusesArchives& /*model*/) {
    static_assert(sizeof(Output) == 0,
                  "torch::save cannot take a model that is set up: write fabric.save_weights(path, model).");
    return archive;
  }
  template <std::same_as<torch::serialize::InputArchive> Input>
  friend Input& operator>>(Input& archive, const RefusesArchives& /*model*/) {
    static_assert(sizeof(Input) == 0,
                  "torch::load cannot take a model that is set up: write fabric.load_weights(path, model).");
    return archive;
  }
};

}  // namespace detail

struct ModuleOptions {
  /// Off leaves each rank its own buffers after `setup`, which saves sending large constant ones at every step.
  bool sync_buffers = true;
  /// Parameters and gradients travel in messages of about this size. Unset: what a DeepSpeed file says, or else 8 MiB,
  /// and up to 25 MiB over NCCL.
  std::optional<std::size_t> bucket_bytes = {};
  /// Picks modules whose parameters travel together whatever their size, as in `heddle::units_of<Block>()`.
  std::function<bool(const torch::nn::Module&)> units = {};
};

/// For `ModuleOptions::units`: the modules of these types, which may be named by their holders.
template <class... Types>
std::function<bool(const torch::nn::Module&)> units_of() {
  return [](const torch::nn::Module& module) { return (... || (module.as<Types>() != nullptr)); };
}

/// The same by the names of classes, such as those that an `ExportedModule` has from Python. Namespaces do not count.
std::function<bool(const torch::nn::Module&)> units_named(std::vector<std::string> class_names);

/// A model that `Fabric::setup` has placed on its device. A handle: copies share the model.
template <class Impl>
class Module : public detail::BracedForward<Module<Impl>, Impl>, public detail::RefusesArchives {
  using Braced = detail::BracedForward<Module<Impl>, Impl>;

 public:
  using Braced::forward;
  using Braced::operator();

  /// Runs `Impl::forward` at the job's precision and returns floating outputs as fp32 (fp64 under 64-true).
  /// `Result` is for a `forward` that is itself a template, as `Sequential`'s is.
  template <class Result = void, class... Args>
  auto forward(Args&&... args) const {
    if constexpr (std::is_void_v<Result>) {
      const auto method =
          [&impl = *impl_]<class... A>(A&&... a) -> decltype(std::declval<Impl&>().forward(std::forward<A>(a)...)) {
        return impl.forward(std::forward<A>(a)...);
      };
      return detail::run_forward(*runtime_, method, std::forward<Args>(args)...);
    } else {
      const auto method = [&impl = *impl_]<class... A>(A&&... a) -> Result {
        return impl.template forward<Result>(std::forward<A>(a)...);
      };
      return detail::run_forward(*runtime_, method, std::forward<Args>(args)...);
    }
  }

  template <class... Args>
  auto operator()(Args&&... args) const {
    return forward<void>(std::forward<Args>(args)...);
  }

  /// Runs another method, or a function that takes `Impl&` first, as `forward` is run.
  template <class Method, class... Args>
  auto call(Method method, Args&&... args) const {
    const auto bound = [&]<class... A>(A&&... a) -> std::invoke_result_t<Method&, Impl&, A...> {
      return std::invoke(method, *impl_, std::forward<A>(a)...);
    };
    return detail::run_forward(*runtime_, bound, std::forward<Args>(args)...);
  }

  const Module* operator->() const { return this; }

  [[nodiscard]] std::vector<torch::Tensor> parameters(bool recurse = true) const {
    return named_parameters(recurse).values();
  }
  [[nodiscard]] std::vector<torch::Tensor> buffers(bool recurse = true) const { return base().buffers(recurse); }
  [[nodiscard]] torch::OrderedDict<std::string, torch::Tensor> named_parameters(bool recurse = true) const {
    return detail::parameters_of(base(), recurse);
  }
  [[nodiscard]] torch::OrderedDict<std::string, torch::Tensor> named_buffers(bool recurse = true) const {
    return base().named_buffers(recurse);
  }
  void train(bool on = true) const { base().train(on); }
  void eval() const { base().eval(); }
  [[nodiscard]] bool is_training() const { return base().is_training(); }
  void zero_grad(bool set_to_none = true) const { base().zero_grad(set_to_none); }

  /// The model itself. Methods called on it run without autocast or casts.
  [[nodiscard]] const std::shared_ptr<Impl>& unwrap() const { return impl_; }

 private:
  friend class Fabric;

  Module(std::shared_ptr<Impl> impl, std::shared_ptr<detail::Runtime> runtime)
      : impl_(std::move(impl)), runtime_(std::move(runtime)) {}

  // A model's own members may hide the names above.
  [[nodiscard]] torch::nn::Module& base() const { return *impl_; }

  std::shared_ptr<Impl> impl_;
  std::shared_ptr<detail::Runtime> runtime_;
};

}  // namespace heddle
