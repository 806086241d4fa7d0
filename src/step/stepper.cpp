#include <heddle/optimizer.h>

#include <algorithm>

#include "base/text.h"
#include "comm/value_collectives.h"
#include "compat/dispatch_keys.h"
#include "device/memory.h"
#include "device/timeline.h"
#include "optim/declared_optimizer.h"
#include "optim/fused.h"
#include "optim/step_counts.h"
#include "optim/stock_optimizers.h"
#include "step/clip.h"
#include "step/compile/trace.h"
#include "step/runtime.h"
#include "step/sharded_step.h"

namespace heddle::detail {

struct Stepper::State {
  std::shared_ptr<Runtime> runtime;
  std::shared_ptr<StepVerdict::Entry> verdict;
  FusedStep fused_step;
  bool elementwise;
  /// Null for a user-written optimizer.
  const StockOptimizer* stock;
  bool declared_sparse;
  bool has_announced_dense_gradients = false;
  bool has_announced_save = false;
  std::int64_t steps_attempted = 0;
  int steps_taken = 0;
  std::optional<std::int64_t> passes_at_last_step = {};  // empty once the count has been found wrong

  /// With whole, undivided parameters a step is local, and several optimizers may step on several threads.
  [[nodiscard]] ThreadGate::Collective take_turn() const {
    const bool communicates = runtime->config.sharding.shards_optimizer() || runtime->mesh.tensor->size() > 1;
    return ThreadGate::Collective(communicates ? runtime->mesh.world->gate() : nullptr);
  }

  /// Takes in the optimizer's parameters, if they have changed.
  void refresh(torch::optim::Optimizer& optimizer) const {
    OptimizedSet& parameters = verdict->parameters;
    if (!parameters.refresh(optimizer)) return;
    const auto any = [&](const auto& test) { return std::ranges::any_of(parameters.parameters(), test); };
    if (!elementwise &&
        (runtime->config.sharding.shards_optimizer() || any([](const auto& p) { return p->divided.has_value(); }))) {
      refuse_to_shard(optimizer);
    }
    if (fused_step == nullptr && any([](const auto& p) { return p->tensor.scalar_type() == at::kHalf; })) {
      require_epsilon_fits_fp16(optimizer);
    }
    adopt_existing_state(optimizer, runtime->models);
    runtime->verdict.reconsider(*verdict);
  }

  /// Makes those sparse gradients dense that the optimizer may not take. A sharded step does so for its pieces.
  void densify_gradients(torch::optim::Optimizer& optimizer) {
    if (runtime->config.sharding.shards_optimizer()) return;
    if (stock == nullptr && (declared_sparse || runtime->mesh.data->size() == 1)) return;
    for (auto& group : optimizer.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        at::Tensor& gradient = parameter.mutable_grad();
        if (!gradient.is_sparse() || (stock != nullptr && takes_sparse_gradients(*stock, group.options()))) continue;
        gradient = gradient.to_dense();
        if (stock != nullptr || std::exchange(has_announced_dense_gradients, true) || runtime->placement.rank != 0)
          continue;
        notice(concat("The sparse gradient of \"", Parameter::of(parameter)->name, "\" is made dense for a ",
                      "user-written optimizer. If it takes sparse ones, write setup(optimizer, {.sparse = true})."));
      }
    }
  }

  /// Runs the closure and averages its loss, so that every rank's line search takes the same turns.
  at::Tensor evaluate(const Closure& closure) const {
    const at::AutoGradMode with_gradients(true);
    at::Tensor loss = closure();
    if (!loss.defined() || runtime->mesh.world->size() == 1) return loss;
    const auto turn = runtime->take_turn();
    Leaves leaves{{loss}, {}};
    all_reduce(*runtime->mesh.world, leaves, Reduce::kMean, {});
    return std::get<at::Tensor>(leaves.values[0]);
  }

  /// Readies the gradients for an update. False if they overflowed, or come from a loss that was not finite. Unless it
  /// `must_know`, it may leave that to the device.
  bool prepare_gradients(torch::optim::Optimizer& optimizer, bool must_know) {
    const auto turn = take_turn();
    refresh(optimizer);
    verdict->parameters.require_synced("step");
    runtime->replicas.before_step(verdict->parameters.parameters());
    densify_gradients(optimizer);
    runtime->verdict.decide(*verdict, must_know);
    if (verdict->last_step_skipped.is_known_to_be_raised()) return false;
    // This check synchronises the device. A wrongly built model fails it at once, so two steps are enough.
    constexpr int kCheckedSteps = 2;
    if (runtime->device.is_cpu() || steps_taken < kCheckedSteps) require_undivided_gradients_agree(verdict->parameters);
    steps_taken = std::min(steps_taken + 1, kCheckedSteps);
    if (runtime->config.max_gradient_norm)
      clip(verdict->parameters, {.max_norm = runtime->config.max_gradient_norm}, {});
    return true;
  }

  /// Only fused kernels can skip on the device. Other optimizers get zeroed gradients, which is enough only if a loss
  /// that is not finite ends the job.
  [[nodiscard]] bool device_can_decide() const {
    if (runtime->models.optimizer_device() != runtime->device) return false;
    return fused_step != nullptr || !runtime->verdict.tolerates_skips();
  }

  /// Whether the optimizer's own step should run, now that no fused kernel has.
  bool prepare_own_step(torch::optim::Optimizer& optimizer) const {
    const at::Tensor skips = verdict->last_step_skipped.on_device();
    if (!skips.defined()) return true;
    if (fused_step != nullptr) {
      settle_step_counts(optimizer);
      return !verdict->last_step_skipped.read();
    }
    const at::Tensor mask = skips != 0;
    const at::NoGradGuard no_grad;
    for (const auto& group : optimizer.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        const at::Tensor& gradient = parameter.grad();
        if (gradient.defined()) (gradient.is_sparse() ? gradient._values() : gradient).masked_fill_(mask, 0);
      }
    }
    return true;
  }

  /// Only a warning: a step may need several passes for each batch, and an epoch may end early.
  void check_accumulation() {
    const auto declared = runtime->config.deepspeed.accumulation_steps;
    if (!declared || !passes_at_last_step) return;
    const std::int64_t passes =
        runtime->backward_passes - std::exchange(*passes_at_last_step, runtime->backward_passes);
    if (passes == *declared) return;
    passes_at_last_step.reset();
    if (runtime->placement.rank == 0) {
      notice(concat("gradient_accumulation_steps is ", *declared, ", but a step followed ", passes,
                    " backward passes. Accumulation is the loop's job: see fabric.deepspeed().accumulation_steps."));
    }
  }
};

Stepper::Stepper(const std::shared_ptr<Runtime>& runtime, torch::optim::Optimizer& optimizer,
                 const std::type_info& type, OptimizerOptions options) {
  const bool elementwise = is_stock_elementwise(type) || (options.elementwise && !is_lbfgs(optimizer));
  state_ = std::make_unique<State>(State{.runtime = runtime,
                                         .verdict = runtime->verdict.add_optimizer(optimizer),
                                         .fused_step = fused_step_for(type, runtime->models.optimizer_device()),
                                         .elementwise = elementwise,
                                         .stock = find_stock_optimizer(type),
                                         .declared_sparse = options.sparse,
                                         .passes_at_last_step = runtime->backward_passes});
  for (const std::string& difference : check_against_declared(optimizer, runtime->config)) {
    if (runtime->placement.rank == 0) notice(difference);
  }
  const auto turn = state_->take_turn();
  state_->refresh(optimizer);
}

Stepper::Stepper(Stepper&&) noexcept = default;
Stepper& Stepper::operator=(Stepper&&) noexcept = default;
Stepper::~Stepper() = default;

void Stepper::follow(const torch::optim::Optimizer& optimizer) noexcept {
  if (state_) state_->verdict->optimizer = &optimizer;
}

torch::Tensor Stepper::step(torch::optim::Optimizer& optimizer, const Closure& closure,
                            const std::function<torch::Tensor(Closure)>& own_step) try {
  State& state = *state_;
  if (compile::Trace* trace = compile::Trace::of(*state.runtime)) {
    if (closure) refuse_if_recorded("gives an optimizer a closure");
    trace->step(optimizer, state.verdict->number);
    return {};
  }
  const TimedPhase timed(state.runtime->timeline(), Phase::kOptimizer);
  ++state.steps_attempted;
  state.verdict->last_step_skipped.lower();
  if (closure && !state.elementwise) {
    // Such an optimizer may have moved the weights already, so an overflow cannot skip its step. It tries again.
    const ThreadKeys callers_keys = thread_keys();
    const NoAutocastGuard no_autocast;
    return own_step([&] {
      const ThreadKeysGuard as_in_caller(callers_keys);
      at::Tensor loss = state.evaluate(closure);
      while (!state.prepare_gradients(optimizer, /*must_know=*/true)) {
        state.runtime->verdict.settle();
        if (state.runtime->verdict.scaler() == nullptr) {
          throw Error(
              "[step] The closure's loss is not finite, and an optimizer that evaluates it itself cannot skip a step.");
        }
        optimizer.zero_grad();
        loss = state.evaluate(closure);
      }
      return loss;
    });
  }

  at::Tensor loss = closure ? state.evaluate(closure) : at::Tensor();
  const NoAutocastGuard no_autocast;
  const auto turn = state.take_turn();  // not for the closure, whose forward may use other threads
  state.check_accumulation();
  if (!state.prepare_gradients(optimizer, !state.device_can_decide())) return loss;
  const auto update = [&] {
    if (state.fused_step != nullptr) {
      const at::NoGradGuard no_grad;
      if (state.fused_step(optimizer, state.verdict->last_step_skipped.on_device())) return;
    }
    if (!state.prepare_own_step(optimizer)) return;
    at::Tensor result = own_step(nullptr);
    if (!closure) loss = std::move(result);
  };
  if (state.runtime->config.sharding.shards_optimizer()) {
    step_on_shards(optimizer, state.verdict->parameters, update);
  } else {
    update();
  }
  return loss;
} catch (c10::Error& error) {
  explain_if_out_of_memory(error, state_->runtime->device);
  throw;
}

bool Stepper::step_was_skipped() const {
  refuse_if_recorded("asks step_was_skipped");
  return state_->verdict->last_step_skipped.read();
}

std::int64_t Stepper::steps_attempted() const { return state_->steps_attempted; }

bool Stepper::tolerates_skips() const { return state_->runtime->verdict.tolerates_skips(); }

void Stepper::require_whole_state(const torch::optim::Optimizer& optimizer) const {
  settle_step_counts(optimizer);
  if (state_->runtime->config.sharding.shards_optimizer() && !lists_pieces(optimizer)) {
    throw UsageError(
        "[optimizer] torch::save and torch::load cannot handle this optimizer: each rank has a shard of its state. "
        "Use fabric.save and fabric.load. To convert a file of torch::save's, load it under ddp and call fabric.save.");
  }
}

void Stepper::warn_if_other_ranks_save() const {
  // One rank speaks for all. A checkpoint itself calls a user-written optimizer's `save` on every rank.
  if (state_->runtime->placement.rank != 1 || state_->stock == nullptr ||
      std::exchange(state_->has_announced_save, true))
    return;
  notice(
      "Rank 1 calls torch::save on an optimizer. Ranks that write one file at once can damage it. Use fabric.save, or "
      "call torch::save only if fabric.is_global_zero().");
}

}  // namespace heddle::detail
