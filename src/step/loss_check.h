#pragma once

#include <heddle/options.h>

#include <cstdint>
#include <deque>
#include <optional>

#include "comm/mesh.h"
#include "device/copy.h"

namespace heddle {

/// Keeps an infinite or NaN loss from the weights.
///
/// On the CPU it reads each loss. On an accelerator the verdict stays there, for the optimizers' kernels to obey, and
/// is reported once it has reached the host without anyone waiting for it.
class LossCheck {
 public:
  /// One optimizer's place in the count of spoiled steps.
  struct Seen {
    std::int64_t on_host = 0;
    at::Tensor on_device = {};
  };

  LossCheck(NonFiniteLoss response, const Mesh& mesh, c10::Device device);
  ~LossCheck();
  LossCheck(const LossCheck&) = delete;
  LossCheck& operator=(const LossCheck&) = delete;

  /// Returns a rank, if the host now knows of a loss there that was not finite.
  std::optional<int> inspect(const at::Tensor& loss);
  /// After a synced backward pass, given a rank that any `inspect` returned: throws, or spoils the step. Collective.
  void conclude_step(std::optional<int> non_finite_on, CallSite site);
  /// Waits for the device, and reports what is still unreported.
  void settle();

  [[nodiscard]] bool stops() const { return !skips_; }
  [[nodiscard]] Seen now() const { return spoiled_steps_; }
  /// Whether a step was spoiled since `seen`, which it moves to now: as far as the host knows, and as a flag that
  /// only the device can tell, if there is one.
  std::pair<bool, at::Tensor> catch_up(Seen& seen) const;

 private:
  struct Verdict {
    Readback ranks_from_the_end;  // 0 if every loss was finite
    std::int64_t step;
    CallSite site;
  };

  [[nodiscard]] std::string finding(int rank, std::int64_t step, CallSite site) const;
  void report(const std::string& finding) const;
  /// Drops the good verdicts that have arrived, or with `waits`, all of them. Returns the rank of a bad one behind
  /// them.
  std::optional<int> first_bad_verdict(bool waits);

  bool checks_;
  bool skips_;
  bool on_device_;
  Mesh mesh_;
  c10::Device device_;
  bool found_here_ = false;
  at::Tensor found_on_device_;  // in this step; or, if the job is to stop, since the last report
  std::deque<Verdict> verdicts_;
  std::int64_t steps_ = 0;
  Seen spoiled_steps_;
};

}  // namespace heddle
