#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "config/job_config.h"
#include "device/flag.h"
#include "precision/loss_scaler.h"
#include "step/loss_monitor.h"
#include "step/optimized_set.h"

namespace heddle {

/// Decides whether an optimizer's step is skipped. `LossMonitor` and `LossScaler` only feed it or follow it.
///
/// The verdict belongs to the gradients. It is set when they come from a loss that was not finite, or overflow under
/// 16-mixed, and it holds until they are discarded. On a device with streams it stays there, for the optimizer's
/// kernels to obey. Its tensors are updated in place and never rebound, so a captured kernel can keep their addresses.
class StepVerdict {
 public:
  /// The verdict on one optimizer's gradients.
  struct Entry {
    OptimizedSet parameters;
    DeviceFlag non_finite;
    DeviceFlag last_step_skipped;
    /// No step has followed the last synced backward pass.
    bool awaits_step = false;
    /// The gradients were not all zero when the host raised `non_finite`, so zeros mean that they were discarded.
    bool had_gradients = false;
    const torch::optim::Optimizer* optimizer = nullptr;
    /// Counts the job's optimizers.
    std::int64_t number = 0;
  };

  StepVerdict(const JobConfig& config, DataParallel& models, c10::Device device);

  /// The verdict keeps an entry up to date for as long as the caller holds it.
  std::shared_ptr<Entry> add_optimizer(const torch::optim::Optimizer& optimizer);
  [[nodiscard]] std::vector<std::shared_ptr<const Entry>> optimizers() const;
  /// After the entry's parameters have changed. Collective.
  void reconsider(Entry& entry);

  /// Forgets gradients that have been discarded, and inspects the loss. Returns what the other ranks must hear.
  BackwardFacts before_backward(const at::Tensor& loss, bool sync);
  /// Takes the facts of all ranks. After a synced pass it judges the new gradients, which is collective.
  void after_backward(const BackwardFacts& all, bool sync, CallSite site);
  /// Gives the verdict on a step, in `entry.last_step_skipped`. Unless it `must_know`, it may leave it on the device.
  void decide(Entry& entry, bool must_know);

  /// Waits for the device, and reports any loss that was not finite.
  void settle() { losses_.settle(); }
  /// Whether the job goes on after a skipped step.
  [[nodiscard]] bool tolerates_skips() const { return scaler_ || !losses_.stops(); }
  /// Null unless the precision scales the loss.
  [[nodiscard]] LossScaler* scaler() { return scaler_ ? &*scaler_ : nullptr; }

 private:
  void forget_if_discarded(Entry& entry);
  void forget_discarded_accumulation();
  void judge_overflows(bool agreed);
  [[nodiscard]] OptimizedSet all_parameters() const;

  DataParallel& models_;
  c10::Device device_;
  std::optional<LossScaler> scaler_;
  LossMonitor losses_;
  std::vector<std::weak_ptr<Entry>> entries_;
  std::int64_t optimizers_added_ = 0;
  std::uint64_t accumulated_versions_ = 0;  // of all gradients, after the last pass that was not synced
};

}  // namespace heddle
