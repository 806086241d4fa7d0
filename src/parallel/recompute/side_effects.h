#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "compat/tensor.h"

namespace heddle {

/// What a call changed besides its results: random generators, and tensors that it wrote to, such as running
/// statistics. It keeps their earlier values, so that the call can be repeated exactly and without a trace.
class SideEffects {
 public:
  void record(const std::function<void()>& call);
  /// Runs `call` from the earlier values, then puts the current ones back.
  void repeat(const std::function<void()>& call) const;
  /// Puts the earlier values back.
  void restore() const;
  /// Whether a weight that the call read has changed since, which no repeat can undo.
  [[nodiscard]] bool weights_have_changed() const;

 private:
  class Recorder;

  struct Draws {
    at::Generator generator;
    at::Tensor state;
  };
  struct Write {
    at::Tensor target;
    at::Tensor value;
  };

  [[nodiscard]] SideEffects current() const;

  std::vector<Draws> draws_;
  std::vector<Write> writes_;
  std::vector<VersionWatch> weight_versions_;
};

}  // namespace heddle
