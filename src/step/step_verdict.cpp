#include "step/step_verdict.h"

#include <heddle/error.h>

#include <utility>

#include "base/hash.h"
#include "config/precision_policy.h"

namespace heddle {

StepVerdict::StepVerdict(const JobConfig& config, DataParallel& models, c10::Device device)
    : models_(models),
      device_(device),
      // Under a loss scale, a loss that is not finite shows as an overflow.
      losses_(policy_of(config.precision).scales_loss ? NonFiniteLoss("ignore") : config.non_finite_loss, models.mesh(),
              device) {
  if (policy_of(config.precision).scales_loss) scaler_.emplace(config.loss_scaling, device);
}

std::shared_ptr<StepVerdict::Entry> StepVerdict::add_optimizer(const torch::optim::Optimizer& optimizer) {
  auto entry = std::make_shared<Entry>(Entry{OptimizedSet(models_, device_), DeviceFlag(device_), DeviceFlag(device_)});
  entry->optimizer = &optimizer;
  entry->number = optimizers_added_++;
  entries_.push_back(entry);
  return entry;
}

std::vector<std::shared_ptr<const StepVerdict::Entry>> StepVerdict::optimizers() const {
  std::vector<std::shared_ptr<const Entry>> live;
  for (const auto& entry : entries_) {
    if (auto held = entry.lock()) live.push_back(std::move(held));
  }
  return live;
}

void StepVerdict::reconsider(Entry& entry) {
  if (!scaler_) return;
  entry.non_finite.lower();
  entry.non_finite.raise_if(entry.parameters.find_overflow(/*agreed=*/false));
}

OptimizedSet StepVerdict::all_parameters() const {
  OptimizedSet all(models_, device_);
  all.refresh(models_.parameters());
  return all;
}

void StepVerdict::forget_if_discarded(Entry& entry) {
  // Overflows are judged afresh after each pass. But a loop may see an infinite norm and discard the gradients without
  // a step, and the scale must still come down.
  const bool matters = std::exchange(entry.awaits_step, false) || !scaler_;
  if (!matters || !entry.non_finite.may_be_raised()) return;
  const at::Tensor remain = entry.parameters.gradients_remain();
  if (scaler_) scaler_->note_discarded(upload(entry.non_finite.as_bool_tensor(), device_) & ~upload(remain, device_));
  entry.non_finite.keep_if(remain);
}

void StepVerdict::forget_discarded_accumulation() {
  const OptimizedSet all = all_parameters();
  // On a device every accumulated pass comes here, and should not read gradients that nothing has touched.
  const bool untouched = !models_.sharding().shards_gradients() && all.gradient_versions() == accumulated_versions_;
  if (!untouched || accumulated_versions_ == 0) losses_.forget_step_unless(all.gradients_remain());
}

BackwardFacts StepVerdict::before_backward(const at::Tensor& loss, bool sync) {
  std::erase_if(entries_, [](const auto& entry) { return entry.expired(); });
  for (const auto& entry : entries_) forget_if_discarded(*entry.lock());
  if (losses_.suspects_step()) forget_discarded_accumulation();

  // A non-finite loss or an exhausted scale is sent in the round that ends backward, so all ranks stop in one step.
  BackwardFacts own{.non_finite_on = losses_.inspect(loss),
                    .next_transfers = sync ? mix(scaler_ ? entries_.size() : 0, 1) : 0};
  if (scaler_) {
    scaler_->update_scale();
    if (sync && scaler_->is_known_to_be_exhausted()) own.non_finite_on = models_.mesh().world->rank();
  }
  return own;
}

void StepVerdict::after_backward(const BackwardFacts& all, bool sync, CallSite site) {
  if (scaler_ && all.non_finite_on) LossScaler::throw_exhausted();
  if (!sync) {
    if (losses_.suspects_step()) accumulated_versions_ = all_parameters().gradient_versions();
    return;
  }
  const bool agreed = all.next_transfers.has_value();
  if (scaler_) return judge_overflows(agreed);

  if (losses_.is_on_device()) {
    if (!agreed) models_.mesh().data->agree({"backward, comparing losses", site});
    const at::Tensor& found = losses_.compare_on_device(site);
    for (const auto& entry : entries_) entry.lock()->non_finite.raise_if(found);
  } else if (all.non_finite_on) {
    for (const auto& held : entries_) {
      Entry& entry = *held.lock();
      entry.non_finite.raise();
      entry.had_gradients = entry.parameters.gradients_remain().item<bool>();
    }
  }
  losses_.end_step(all.non_finite_on, site);  // last, as it may throw and the program may still step
}

// Now and not at the step, because clipping could hide an overflow.
void StepVerdict::judge_overflows(bool agreed) {
  for (const auto& held : entries_) {
    Entry& entry = *held.lock();
    entry.non_finite.lower();
    entry.non_finite.raise_if(entry.parameters.find_overflow(agreed));
    entry.awaits_step = true;
  }
  if (entries_.empty() && all_parameters().find_overflow(agreed).item<bool>()) {
    throw UsageError(
        "[backward] A gradient overflowed, as they do now and then under 16-mixed, and no optimizer is set "
        "up to skip the step. Write auto optimizer = fabric.setup(torch::optim::Adam(...)).");
  }
}

void StepVerdict::decide(Entry& entry, bool must_know) {
  entry.awaits_step = false;
  if (scaler_) {
    scaler_->note_step(entry.non_finite.as_bool_tensor());
  } else if (entry.non_finite.is_known_to_be_raised() && entry.had_gradients) {
    forget_if_discarded(entry);
  }
  if (must_know) entry.non_finite.read();
  entry.last_step_skipped.copy_from(entry.non_finite);
}

}  // namespace heddle
