#pragma once

#include <c10/util/SmallVector.h>
#include <torch/nn/module.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "step/runtime.h"

namespace heddle::compile {

/// A job's models at the start of a call. It keeps them alive.
class JobView {
 public:
  /// Each module's `is_training`, and then each parameter's `requires_grad`.
  using Flags = std::vector<bool>;

  explicit JobView(detail::Runtime& job);

  [[nodiscard]] detail::Runtime& job() const { return job_; }
  [[nodiscard]] std::span<Parameter* const> parameters() const { return parameters_; }

  [[nodiscard]] Flags flags() const;
  void set_flags(const Flags& flags) const;

  /// Appends all that selects a plan: the tensors' layouts, the thread's modes, and the state of models and optimizers.
  /// While it is the same, so are the addresses of the parameters and optimizers, which plans therefore keep.
  void append_key(std::span<const at::Tensor> arguments, std::string& key) const;

 private:
  detail::Runtime& job_;
  std::vector<std::shared_ptr<Bucket>> buckets_;
  c10::SmallVector<Parameter*, 32> parameters_;
  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
};

}  // namespace heddle::compile
