#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <span>
#include <vector>

#include "compat/tensor.h"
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

  /// A scalar that is not 0 if the gradients hold an infinity or a NaN, on any rank. Collective, if ranks hold
  /// different gradients. `agreed` says that the data ranks have just agreed on this call.
  [[nodiscard]] at::Tensor find_overflow(bool agreed) const;

  /// A bool scalar: false if every gradient is undefined or zero, as after either kind of `zero_grad`. It is on the
  /// host unless that takes a look at values on the device.
  [[nodiscard]] at::Tensor gradients_remain() const;
  /// Changes whenever a whole gradient is written, set or reset.
  [[nodiscard]] std::uint64_t gradient_versions() const;

 private:
  const DataParallel& models_;
  c10::Device device_;
  std::vector<TensorId> listed_;
  std::vector<std::shared_ptr<Parameter>> parameters_;
};

}  // namespace heddle
