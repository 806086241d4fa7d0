#include <heddle/error.h>
#include <heddle/lr.h>
#include <heddle/optimizer.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "graph/recorder.h"
#include "optim/stock_optimizers.h"

namespace heddle::lr {
namespace {

namespace optim = torch::optim;

void set_momentum(optim::OptimizerOptions& options, double momentum) {
  double* field = momentum_in(options);
  if (field == nullptr)
    throw UsageError("[lr::Scheduler] This optimizer has no momentum to set. Pass {.cycle_momentum = false}.");
  *field = momentum;
}

/// Null unless the optimizer is set up.
const detail::Stepper* stepper_in(const optim::Optimizer& optimizer) {
  const auto* stepped = dynamic_cast<const detail::Stepped*>(&optimizer);
  return stepped != nullptr ? &stepper_of(*stepped) : nullptr;
}

}  // namespace

Scheduler::Scheduler(optim::Optimizer& optimizer, Schedule schedule)
    : optimizer_(&optimizer), schedule_(std::move(schedule)) {
  if (const detail::Stepper* stepper = stepper_in(optimizer)) optimizer_steps_ = stepper->steps_attempted();
  const auto& groups = optimizer.param_groups();
  if (!groups.empty() && std::ranges::all_of(groups, [](const auto& group) { return group.options().get_lr() == 0; })) {
    throw UsageError(
        "[lr::Scheduler] A schedule scales the optimizer's present rate, which is 0. After another schedule, set the "
        "rate anew first.");
  }
  apply();
}

void Scheduler::step() {
  if (graph::Recorder* recorder = graph::Recorder::active()) {
    recorder->depend_on(lifetime_.watch());
    recorder->call({"scheduler.step", [this](graph::Invocation& /*call*/) { step(); }});
    return;
  }
  if (const detail::Stepper* stepper = stepper_in(*optimizer_)) {
    const std::int64_t before = std::exchange(optimizer_steps_, stepper->steps_attempted());
    // step_was_skipped may wait for the device. A job that ends on a skipped step has no need to ask.
    if (optimizer_steps_ == before + 1 && stepper->tolerates_skips() && stepper->step_was_skipped()) return;
  }
  const auto& groups = optimizer_->param_groups();
  for (std::size_t index = 0; index < std::min(groups.size(), rates_.size()); ++index) {
    if (const double now = groups[index].options().get_lr(); now != rates_[index]) {
      throw UsageError(concat("[lr::Scheduler] Something else changed the rate from ", rates_[index], " to ", now,
                              ", which this step would undo. Use one scheduler at a time, and load it together with "
                              "its optimizer."));
    }
  }
  ++step_;
  apply();
}

void Scheduler::apply() {
  auto& groups = optimizer_->param_groups();
  if (groups.empty()) {
    throw UsageError(
        "[lr::Scheduler] The optimizer has no parameters. Make the scheduler from the one that setup returns.");
  }
  rates_.clear();
  for (std::size_t index = 0; index < groups.size(); ++index) {
    optim::OptimizerOptions& options = groups[index].options();
    if (index == base_rates_.size()) base_rates_.push_back(options.get_lr());
    const double next = schedule_.rate(step_, base_rates_[index]);
    if (!std::isfinite(next) || next < 0)
      throw UsageError(concat("[lr::Scheduler] The schedule gives a rate of ", next, " at step ", step_, "."));
    if (schedule_.momentum) set_momentum(options, schedule_.momentum(step_));
    options.set_lr(next);
    rates_.push_back(options.get_lr());
  }
}

double Scheduler::rate() const { return optimizer_->param_groups().at(0).options().get_lr(); }

State Scheduler::state() { return {{"step", step_}, {"base_rates", base_rates_}, {"rates", rates_}}; }

}  // namespace heddle::lr
