#pragma once

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/function.h>

#include <cstdint>
#include <string>
#include <vector>

namespace heddle {

/// A `shared_ptr` up to LibTorch 2.12, and an `intrusive_ptr` since.
using NodePointer = decltype(torch::autograd::Edge::function);

/// A tensor that a backward pass will accumulate a gradient into.
struct GraphLeaf {
  at::Tensor tensor;
  NodePointer accumulator;
  /// The sequence number of its first use. Backward runs from high numbers to low, so it is complete after this one.
  std::uint64_t first_use;
};

/// Misses leaves that only a backward pass nested in a custom function reaches.
std::vector<GraphLeaf> leaves_of(const at::Tensor& loss);

/// The node that adds gradients to `leaf.grad()`. It is the same one for as long as somebody holds it.
NodePointer accumulator_of(const at::Tensor& leaf);

/// The name of the backward function that this thread is in, such as "MaxBackward1". Empty if there is none.
std::string current_backward_function();

/// Whether this thread is running a backward pass, or `torch::autograd::grad`.
bool in_backward_pass();

/// From now on the calling thread runs its backward passes itself, on an accelerator too.
inline void keep_backward_on_this_thread() { c10::AutogradState::get_tls_state().set_multithreading_enabled(false); }

}  // namespace heddle
