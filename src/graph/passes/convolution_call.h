#pragma once

#include <optional>

#include "cpu/convolution_shape.h"
#include "graph/graph.h"

namespace heddle::graph {

/// A node that is a 1-D or 2-D convolution, or its backward pass.
struct ConvolutionCall {
  /// The best way to run it once its maps have their channels innermost.
  enum class Way : std::uint8_t { kProduct, kWinograd, kDirect, kOperator, kNotChannelsLast };

  static std::optional<ConvolutionCall> of(const Graph& graph, const Node& node);

  bool is_backward;
  /// The positions of its arguments.
  [[nodiscard]] std::size_t input() const { return is_backward ? 1 : 0; }
  [[nodiscard]] std::size_t weight() const { return input() + 1; }

  ConvolutionShape shape;
  std::int64_t filters;
  Way way;
};

}  // namespace heddle::graph
