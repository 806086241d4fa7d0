#pragma once

#include <heddle/detail/export_call.h>

#include <span>
#include <vector>

#include "graph/tracer.h"
#include "step/runtime.h"

namespace heddle::exported {

struct TracedCall {
  graph::Traced traced;
  /// The arguments' tensors as the graph takes them.
  std::vector<at::Tensor> samples;
  detail::Tree result;
};

/// Traces a call at the job's dtype but without its autocast, and checks the graph against the model on other values.
/// Buffers and random generators are left as they were. Throws a `UsageError` that says why, if it cannot be done.
TracedCall trace_call(const detail::Runtime& job, const detail::ExportCall& call, std::span<const at::Tensor> weights);

}  // namespace heddle::exported
