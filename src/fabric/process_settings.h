#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <vector>

#include "fabric/job_plan.h"

namespace heddle {

/// A job's hold on what LibTorch has only once in a process: the CPU's kernels and allocator, TF32, cuDNN's
/// benchmarking, and each accelerator's generator. A job of processes keeps its settings when it ends. When the last
/// job of threads ends, the host gets back what it had, except for the allocator.
class SettingsClaim {
 public:
  /// Applies the plan's settings. Throws a `UsageError` if they conflict with those of a running job, unless both are
  /// jobs of processes, where the later one wins.
  explicit SettingsClaim(const JobPlan& plan);
  ~SettingsClaim();
  SettingsClaim(const SettingsClaim&) = delete;
  SettingsClaim& operator=(const SettingsClaim&) = delete;

 private:
  void require_no_conflict_with(const SettingsClaim& running) const;

  bool of_threads_;
  Tunings tunings_;
  std::optional<bool> tf32_;
  std::optional<bool> cudnn_benchmark_;
  /// Of a job of processes, all that this one might get.
  std::vector<c10::Device> accelerators_;
  bool uses_device_backend_;
};

}  // namespace heddle
