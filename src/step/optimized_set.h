#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <span>
#include <vector>

#include "parallel/data_parallel.h"

namespace heddle {

/// The distinct parameters of an optimizer, as the job knows them.
class OptimizedSet {
 public:
  OptimizedSet(const DataParallel& models, c10::Device device) : models_(models), device_(device) {}

  /// Follows `add_param_group`. Returns whether anything changed; throws for a parameter of no set-up model.
  bool refresh(const torch::optim::Optimizer& optimizer);
  bool refresh(std::span<const at::Tensor> tensors);

  [[nodiscard]] const DataParallel& models() const { return models_; }
  [[nodiscard]] c10::Device device() const { return device_; }
  /// Where `local_gradient`s are kept.
  [[nodiscard]] c10::Device gradient_device() const {
    return models_.sharding().shards_gradients() ? models_.optimizer_device() : device_;
  }
  [[nodiscard]] std::span<const std::shared_ptr<Parameter>> parameters() const { return parameters_; }

  /// Throws if some gradients come from a pass with `sync` off, and so may differ from rank to rank.
  void require_synced(const char* caller) const;
  /// What this rank holds of a parameter's gradient: all of it, its shard, or nothing.
  [[nodiscard]] at::Tensor local_gradient(const Parameter& parameter) const;

  /// Notes whether the gradients hold an infinity or a NaN now, as clipping could hide it from the step.
  /// Collective, if ranks hold different gradients.
  void note_overflow();
  /// What was last noted, as a bool scalar; undefined if nothing has been. The same on every rank.
  [[nodiscard]] const at::Tensor& overflowed() const { return overflow_; }

  /// No step has followed the last synced backward pass.
  bool awaits_step = false;

 private:
  const DataParallel& models_;
  c10::Device device_;
  std::vector<const c10::TensorImpl*> listed_;
  std::vector<std::shared_ptr<Parameter>> parameters_;
  at::Tensor overflow_;
};

}  // namespace heddle
