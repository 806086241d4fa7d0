#include <limits>

#include "compat/parallel.h"
#include "cpu/max_pool_kernel.h"
#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"

namespace heddle::graph {
namespace {

bool lower_max_pool(Rewriter& out, const Node& node, const Usages& /*usages*/) {
  const bool is_backward = aten_name(node) == "max_pool2d_with_indices_backward";
  if (!is_backward && aten_name(node) != "max_pool2d_with_indices") return false;
  // After the input come the window's size, stride, padding and dilation, and whether to round up.
  const std::size_t input = is_backward ? 1 : 0;
  const std::vector<Operand> reads =
      is_backward ? std::vector{operand_at(node, 0), operand_at(node, 7)} : std::vector{operand_at(node, 0)};
  std::vector<Operand> writes = results_of(node);
  const auto suits = [&](const Operand& operand) {
    if (operand.value == kNoValue) return false;
    const Layout layout = out.layout_of(operand);
    return layout.sizes.size() == 4 && layout.is_channels_last() &&
           (layout.dtype == at::kFloat || layout.dtype == at::kLong);
  };
  if (!std::ranges::all_of(reads, suits) || !std::ranges::all_of(writes, suits) ||
      out.layout_of(reads[0]).dtype != at::kFloat || node.arguments[input + 5].constant.toBool())
    return false;
  const auto sizes = [&](std::size_t position) { return node.arguments[input + position].constant.toDimVector(); };
  const auto shape =
      pooling_windows(out.layout_of(operand_at(node, input)).sizes, sizes(1), sizes(2), sizes(3), sizes(4));
  // The kernels have channels for lanes, and samples for threads.
  constexpr std::int64_t kLeastChannels = 16;
  constexpr std::int64_t kLeastPerThread = 1 << 16;
  if (!shape || shape->channels < kLeastChannels || shape->pixels() > std::numeric_limits<std::int32_t>::max() ||
      shape->samples < threads_for(shape->samples * shape->pixels() * shape->channels, kLeastPerThread))
    return false;
  // The backward kernel visits each window for each of its pixels.
  constexpr std::int64_t kMostOverlap = 4;
  if (is_backward && shape->taps() > kMostOverlap * shape->stride[0] * shape->stride[1]) return false;
  const auto forward = [shape = *shape](Addresses at) {
    max_pool_pixels(shape, address_as(at, 0), address_as(at, 1), address_as<std::int64_t>(at, 2));
  };
  const auto backward = [shape = *shape](Addresses at) {
    max_pool_pixels_backward(shape, address_as(at, 0), address_as<std::int64_t>(at, 1), address_as(at, 2));
  };
  out.launch(is_backward ? Kernel{"max-pooling backward", backward} : Kernel{"max-pooling", forward}, reads,
             std::move(writes), node.results);
  return true;
}

}  // namespace

void call_pooling_directly(Graph& graph) { lower_operators(graph, lower_max_pool); }

}  // namespace heddle::graph
