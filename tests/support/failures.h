#pragma once

#include <functional>
#include <string>

#include "support/expect.h"
#include "support/host_device.h"
#include "support/job.h"

/// Failures that a training loop may catch and survive.
namespace heddle::testing {

inline std::string out_of_memory_text(const Fabric& fabric) {
  return "no memory left on rank " + std::to_string(fabric.global_rank());
}

/// Makes backward throw `c10::OutOfMemoryError` when it reaches `activation`.
inline void run_out_of_memory_at(const Fabric& fabric, const torch::Tensor& activation) {
  activation.register_hook(
      [text = out_of_memory_text(fabric)](const torch::Tensor&) { C10_THROW_ERROR(OutOfMemoryError, text); });
}

inline ::testing::AssertionResult runs_out_of_memory(const Fabric& fabric, const std::function<void()>& action) {
  return throws<c10::OutOfMemoryError>(action, {out_of_memory_text(fabric)});
}

/// Afterwards the host knows of every non-finite loss so far, so the next synced backward reports it.
inline void wait_for_verdicts(const Fabric& fabric) {
  std::ignore = torch::zeros({}, fabric.device()).cpu();
  host_device::finish();
}

/// Runs a synced backward pass on a non-finite loss under "stop", and expects its error. A device with streams reports
/// it in a later pass, for which `clean_backward` runs.
inline ::testing::AssertionResult reports_non_finite_loss(const Fabric& fabric,
                                                          const std::function<void()>& non_finite_backward,
                                                          const std::function<void()>& clean_backward) {
  if (fabric.device().is_cpu()) return throws<Error>(non_finite_backward, {"infinite or NaN"});
  non_finite_backward();
  wait_for_verdicts(fabric);
  return throws<Error>(clean_backward, {"infinite or NaN"});
}

}  // namespace heddle::testing
