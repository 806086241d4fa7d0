#pragma once

#include <heddle/detail/lifetime.h>
#include <heddle/state.h>
#include <torch/optim/optimizer.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

/// Learning-rate schedules, with the values of Python's `torch.optim.lr_scheduler`.
namespace heddle::lr {

/// An optimizer's settings as functions of the step, which counts from 0.
struct Schedule {
  /// Python's `LambdaLR`: `factor(step)` times the rate that the optimizer had when its scheduler was made.
  template <class Factor>
    requires std::is_invocable_r_v<double, Factor&, std::int64_t>
  Schedule(Factor factor)
      : rate([factor = std::move(factor)](std::int64_t step, double base) mutable { return base * factor(step); }) {}
  /// A constant rate.
  Schedule() = default;

  /// Assign to it for a rate that is no multiple of the first.
  std::function<double(std::int64_t step, double base_rate)> rate = [](std::int64_t, double base) { return base; };
  /// SGD's or RMSprop's momentum, or Adam's first beta. Empty leaves it alone.
  std::function<double(std::int64_t step)> momentum;
};

/// `LinearLR`: from one multiple of the rate to another, where it stays.
[[nodiscard]] Schedule linear(std::int64_t steps, double start_factor = 1, double end_factor = 0);
/// `CosineAnnealingLR`: from the rate down to `min_rate` at `steps`, after which it climbs again.
[[nodiscard]] Schedule cosine(std::int64_t steps, double min_rate = 0);
/// Rises evenly for `steps` to where `then` starts, and goes on with that.
[[nodiscard]] Schedule warm_up(std::int64_t steps, const Schedule& then = {});

/// The arguments of Python's `OneCycleLR`.
struct OneCycleOptions {
  double pct_start = 0.3;
  double div_factor = 25;
  double final_div_factor = 1e4;
  bool cycle_momentum = true;
  double base_momentum = 0.85;
  double max_momentum = 0.95;
};

/// `OneCycleLR`, with the optimizer's rate as `max_lr`. After `steps` it stays at its last value.
[[nodiscard]] Schedule one_cycle(std::int64_t steps, const OneCycleOptions& options = {});

/// Applies a schedule to each parameter group of an optimizer, which must outlive it. It can be part of a `State`.
class Scheduler {
 public:
  /// Sets the values of step 0.
  Scheduler(torch::optim::Optimizer& optimizer, Schedule schedule);

  /// Sets those of the next step, unless the optimizer has had one step since the last call, and skipped it.
  /// Throws a `UsageError` if something else has changed a rate meanwhile.
  void step();

  /// The first group's rate now.
  [[nodiscard]] double rate() const;

  /// Its step, and its first and latest rates. Save and load it together with the optimizer.
  [[nodiscard]] State state();

 private:
  void apply();

  torch::optim::Optimizer* optimizer_;
  Schedule schedule_;
  std::vector<double> base_rates_;
  std::vector<double> rates_;
  std::int64_t step_ = 0;
  std::int64_t optimizer_steps_ = 0;
  detail::Lifetime lifetime_;
};

}  // namespace heddle::lr
