#pragma once

#include <heddle/options.h>

#include <cstdint>
#include <deque>
#include <optional>

#include "comm/mesh.h"
#include "device/copy.h"

namespace heddle {

/// Finds infinite and NaN losses, and tells the user of them. What follows for the step is up to `StepVerdict`.
///
/// On the CPU it reads each loss. On a device with streams the finding stays there, and is reported once it has reached
/// the host without anyone waiting for it.
class LossMonitor {
 public:
  LossMonitor(NonFiniteLoss response, Mesh mesh, c10::Device device);
  ~LossMonitor();
  LossMonitor(const LossMonitor&) = delete;
  LossMonitor& operator=(const LossMonitor&) = delete;

  /// Whether a finding is an error, and not only a notice.
  [[nodiscard]] bool stops() const { return !skips_; }
  [[nodiscard]] bool is_on_device() const { return in_step_.defined(); }

  /// Returns a rank, if the host now knows of a loss there that was not finite.
  std::optional<int> inspect(const at::Tensor& loss);
  /// Whether a loss since the last synced backward pass was not finite, or on a device, may have been.
  [[nodiscard]] bool suspects_step() const { return suspects_step_; }
  /// Forgets those losses, unless their gradients remain. It takes a bool scalar on any device.
  void forget_step_unless(const at::Tensor& gradients_remain);

  /// After a synced backward pass on a device: compares the ranks' losses. Collective, once the ranks have agreed.
  /// Returns a float scalar that is above 0 if one was not finite, or if an earlier one is about to stop the job.
  const at::Tensor& compare_on_device(CallSite site);
  /// Ends that pass. It reports a finding if any rank's `inspect` returned one, which is `non_finite_on`.
  void end_step(std::optional<int> non_finite_on, CallSite site);
  /// Waits for the device, and reports what is still unreported.
  void settle();

 private:
  struct Finding {
    Readback ranks_from_the_end;  // 0 if every loss was finite
    std::int64_t step;
    CallSite site;
  };

  void forget_step();
  void report(int rank, std::int64_t step, CallSite site) const;
  /// Drops the findings of finite losses that have arrived, or with `waits`, all of them. Returns the rank in the next
  /// finding, if that has arrived too.
  std::optional<int> first_non_finite(bool waits);

  bool checks_;
  bool skips_;
  Mesh mesh_;
  bool suspects_step_ = false;
  // Ranks are counted from the end, so that a maximum picks the lowest. Both are updated in place.
  at::Tensor in_step_;
  at::Tensor unreported_;
  std::deque<Finding> findings_;
  std::int64_t steps_ = 0;
};

}  // namespace heddle
