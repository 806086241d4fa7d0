#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "graph/graph.h"

namespace heddle::graph {

/// Summaries of what a dry run computed, to compare it with another.
class Evidence {
 public:
  /// Takes undefined tensors too.
  void note(const at::Tensor& tensor);
  /// Allows for kernels whose sums vary in order.
  [[nodiscard]] bool agrees_with(const Evidence& other) const;

 private:
  struct Summary {
    at::Tensor sample;
    at::Tensor total;
    double tolerance;
  };

  std::vector<Summary> summaries_;
};

/// Calls a routine's stand-in, and notes its arguments.
void rehearse(const Routine& routine, Invocation& invocation);

/// Fills the result of `empty` and its kin with NaN, so that a write which no operator makes is missed for certain.
void poison_if_uninitialised(const c10::OperatorHandle& op, const at::Tensor& result);

}  // namespace heddle::graph
