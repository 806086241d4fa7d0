#include "graph/passes/convolution_call.h"

#include <algorithm>

#include "cpu/tunings.h"
#include "cpu/winograd.h"
#include "graph/passes/rewriter.h"

namespace heddle::graph {

std::optional<ConvolutionCall> ConvolutionCall::of(const Graph& graph, const Node& node) {
  const std::string_view name = aten_name(node);
  if ((name != "convolution" && name != "convolution_backward") || node.op->schema().is_mutable()) return std::nullopt;
  ConvolutionCall call{.is_backward = name != "convolution", .shape = {}, .filters = 0, .way = Way::kNotChannelsLast};
  const Layout& input = graph.layout_of(operand_at(node, call.input()));
  const Layout& weight = graph.layout_of(operand_at(node, call.weight()));
  const bool is_2d = input.sizes.size() == 4;
  if ((!is_2d && input.sizes.size() != 3) || weight.sizes.size() != input.sizes.size() ||
      (input.dtype != at::kFloat && input.dtype != at::kBFloat16) || weight.dtype != input.dtype) {
    return std::nullopt;
  }
  // After the bias come stride, padding, dilation, transposed, output_padding and groups.
  const auto option = [&](std::size_t index) -> const c10::IValue& {
    return node.arguments[call.weight() + 2 + index].constant;
  };
  const auto pair = [&](c10::IntArrayRef numbers, std::int64_t height_in_1d) {
    return ConvolutionShape::Pair{is_2d ? numbers.front() : height_in_1d, numbers.back()};
  };
  call.filters = weight.sizes[0];
  call.shape = {.samples = input.sizes[0],
                .channels = input.sizes[1],
                .input = pair(c10::IntArrayRef(input.sizes).slice(2), 1),
                .kernel = pair(c10::IntArrayRef(weight.sizes).slice(2), 1),
                .stride = pair(option(0).toDimVector(), 1),
                .padding = pair(option(1).toDimVector(), 0),
                .dilation = pair(option(2).toDimVector(), 1)};
  const bool is_ordinary = is_in_use(Tuning::kDirectKernels) && !option(3).toBool() && option(5).toInt() == 1 &&
                           weight.is_contiguous() && call.shape.find_output();
  constexpr std::int64_t kLeastInTile = 4;  // its rows are samples, and its columns filters
  constexpr std::int64_t kSmallMap = 16;    // on which oneDNN mostly reorders weights
  // Few operators keep 1-D maps channels-last, and turning them back costs too much once they outgrow the cache.
  constexpr std::int64_t kMostIn1d = 1 << 20;
  if (!is_2d && call.shape.samples * call.filters * call.shape.positions() > kMostIn1d) return call;
  if (is_ordinary && call.shape.meets_each_pixel_once()) {
    call.way = Way::kProduct;
  } else if (is_ordinary && input.dtype == at::kFloat && is_in_use(Tuning::kWinograd) &&
             WinogradConvolution::pays(call.shape, call.filters)) {
    call.way = Way::kWinograd;
  } else if (is_ordinary && input.dtype == at::kFloat && std::min(call.shape.samples, call.filters) >= kLeastInTile) {
    call.way = Way::kDirect;
  } else if (is_2d && call.shape.pixels() > kSmallMap * call.shape.stride[0] * call.shape.stride[1]) {
    call.way = Way::kOperator;
  }
  return call;
}

}  // namespace heddle::graph
