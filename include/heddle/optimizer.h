#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <typeinfo>
#include <utility>

namespace heddle {

struct OptimizerOptions {
  /// Declares that a user-written optimizer updates each element from that element's gradient and state alone,
  /// so that it can be sharded. Its `step` is then given flat pieces of the parameters.
  bool elementwise = false;
  /// Declares that a user-written optimizer takes sparse gradients. Otherwise it gets dense ones on several ranks.
  bool sparse = false;
};

/// Set exactly one of `max_norm` and `max_value`.
struct ClipOptions {
  std::optional<double> max_norm = {};
  std::optional<double> max_value = {};
  /// The p of the p-norm; may be infinity.
  double norm_type = 2.0;
};

namespace detail {

struct Runtime;

/// The compiled half of `Optimizer<O>`.
class Stepper {
 public:
  using Closure = torch::optim::Optimizer::LossClosure;

  Stepper(const std::shared_ptr<Runtime>& runtime, torch::optim::Optimizer& optimizer, const std::type_info& type,
          OptimizerOptions options);
  Stepper(Stepper&&) noexcept;
  Stepper& operator=(Stepper&&) noexcept;
  ~Stepper();

  /// After the optimizer has moved.
  void follow(const torch::optim::Optimizer& optimizer) noexcept;
  torch::Tensor step(torch::optim::Optimizer& optimizer, const Closure& closure,
                     const std::function<torch::Tensor(Closure)>& own_step);
  [[nodiscard]] bool step_was_skipped() const;
  [[nodiscard]] std::int64_t steps_attempted() const;
  /// Whether the job goes on after a skipped step.
  [[nodiscard]] bool tolerates_skips() const;
  void require_whole_state(const torch::optim::Optimizer& optimizer) const;
  void warn_if_other_ranks_save() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// What a scheduler can find from a plain `torch::optim::Optimizer&`.
class Stepped {
 public:
  friend const Stepper& stepper_of(const Stepped& optimizer) { return optimizer.heddle_stepper_; }

 protected:
  explicit Stepped(Stepper stepper) : heddle_stepper_(std::move(stepper)) {}

  Stepper heddle_stepper_;  // named so as to meet no member of a user's optimizer
};

}  // namespace detail

/// An optimizer that `Fabric::setup` has joined to the job. It is an `O`, so schedulers take it as one.
template <class O>
class Optimizer final : public O, public detail::Stepped {
 public:
  // NOLINTBEGIN(bugprone-use-after-move,*-noexcept-move*): each base takes its own part
  Optimizer(Optimizer&& other) noexcept(std::is_nothrow_move_constructible_v<O>)
      : O(static_cast<O&&>(other)), detail::Stepped(static_cast<detail::Stepped&&>(other)) {
    heddle_stepper_.follow(*this);
  }
  Optimizer& operator=(Optimizer&& other) noexcept(std::is_nothrow_move_assignable_v<O>)
    requires std::is_move_assignable_v<O>
  {
    O::operator=(static_cast<O&&>(other));
    detail::Stepped::operator=(static_cast<detail::Stepped&&>(other));
    heddle_stepper_.follow(*this);
    return *this;
  }
  // NOLINTEND(bugprone-use-after-move,*-noexcept-move*)

  /// Updates the weights, unless 16-mixed overflowed. A closure's loss is averaged across ranks.
  torch::Tensor step(torch::optim::Optimizer::LossClosure closure = nullptr) override {
    return heddle_stepper_.step(*this, closure, [this](auto own_closure) { return O::step(std::move(own_closure)); });
  }

  /// Whether the last `step` changed nothing because a gradient or the loss was not finite. The same on every rank.
  [[nodiscard]] bool step_was_skipped() const { return heddle_stepper_.step_was_skipped(); }

  /// As `O`'s, but they throw if the state is sharded.
  void save(torch::serialize::OutputArchive& archive) const override {
    heddle_stepper_.require_whole_state(*this);
    heddle_stepper_.warn_if_other_ranks_save();
    O::save(archive);
  }
  void load(torch::serialize::InputArchive& archive) override {
    heddle_stepper_.require_whole_state(*this);
    O::load(archive);
  }

 private:
  friend class Fabric;

  Optimizer(O&& optimizer, const std::shared_ptr<detail::Runtime>& runtime, OptimizerOptions options)
      : O(std::move(optimizer)), detail::Stepped({runtime, *this, typeid(O), options}) {}
};

}  // namespace heddle
