#pragma once

#include <functional>

#include "compat/autograd_graph.h"

namespace heddle {

/// While it lives, each defined gradient that reaches a leaf's `accumulator` goes through `transform` before it is
/// added to `.grad()`. The program's own hooks on that node stay as they are.
class GradientTransform {
 public:
  GradientTransform(NodePointer accumulator, std::function<at::Tensor(const at::Tensor&)> transform);
  ~GradientTransform();
  GradientTransform(const GradientTransform&) = delete;
  GradientTransform& operator=(const GradientTransform&) = delete;

 private:
  NodePointer accumulator_;
  const torch::autograd::FunctionPreHook* hook_;
};

}  // namespace heddle
