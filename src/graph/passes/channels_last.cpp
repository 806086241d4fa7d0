#include <algorithm>
#include <unordered_map>

#include "compat/operators.h"
#include "compat/parallel.h"
#include "cpu/transpose.h"
#include "graph/passes/convolution_call.h"
#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"
#include "graph/passes/usage.h"

namespace heddle::graph {
namespace {

/// Whether it is at least as fast with channels last, and then lays its results out so too.
bool follows_its_maps(const Node& node) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"native_batch_norm", "native_batch_norm_backward", "max_pool2d_with_indices", "max_pool2d_with_indices_backward",
       "avg_pool2d", "avg_pool2d_backward", "_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward",
       "upsample_nearest2d", "upsample_nearest2d_backward", "_to_copy", "mean", "sum", "leaky_relu_",
       "leaky_relu_backward", "elu_", "elu_backward", "hardtanh_", "hardtanh_backward"});
  if (aten_name(node).empty() || draws_random_numbers(*node.op) || has_out_argument(node.op->schema())) return false;
  return is_pointwise(*node.op) || std::ranges::find(kNames, aten_name(node)) != kNames.end();
}

/// Contiguous, and not also channels-last.
bool is_channels_first(const Layout& layout) {
  return (layout.sizes.size() == 3 || layout.sizes.size() == 4) && layout.elements() > 0 && !layout.is_conjugate &&
         !layout.is_negated && layout.is_contiguous() && !layout.is_channels_last();
}

class ChannelsLast {
 public:
  explicit ChannelsLast(Graph& graph) : out_(graph), usages_(graph), is_pinned_(graph.values.size()) {
    for (const Node& node : graph.nodes) {
      for_each_written(node, [&](const Operand& operand) {
        if (!follows_its_maps(node) || !graph.layout_of(operand).has_places_of(graph.layout_of({operand.value})))
          is_pinned_[operand.value] = true;
      });
    }
  }

  void run() {
    out_.run([&](Node& node, std::size_t /*index*/) { visit(node); });
  }

 private:
  /// A value that now has its channels last.
  struct Turned {
    Layout as_recorded;
    /// A copy in that layout, while it is current.
    ValueId copy = kNoValue;
  };

  [[nodiscard]] bool is_whole_turned(const Operand& operand) const {
    const auto found = turned_.find(operand.value);
    if (found == turned_.end() || !operand.view) return found != turned_.end();
    // It may group the pixels otherwise, as 1-D pooling does.
    const Layout& view = *operand.view;
    const Layout& whole = found->second.as_recorded;
    return is_channels_first(view) && view.offset == 0 && view.dtype == whole.dtype &&
           view.elements() == whole.elements() && view.sizes[0] == whole.sizes[0] && view.sizes[1] == whole.sizes[1];
  }

  /// One of the two is contiguous, and the other has its channels last.
  void convert(const Operand& from, ValueId to) {
    const Layout layout = out_.layout_of(from);
    const auto bytes = static_cast<std::int64_t>(c10::elementSize(layout.dtype));
    if (bytes != 2 && bytes != 4) {
      out_.allocate(to);
      return out_.copy(from, {to});
    }
    const std::int64_t samples = layout.sizes[0];
    const std::int64_t count = layout.elements() / samples;
    const std::int64_t rows = layout.is_contiguous() ? layout.sizes[1] : count / layout.sizes[1];
    const auto run = [=](Addresses at) {
      constexpr std::int64_t kLeastPerThread = 1 << 14;
      in_parallel(samples, 1 + (kLeastPerThread / count), [&](std::int64_t first, std::int64_t end) {
        for (std::int64_t start = first * count * bytes; start < end * count * bytes; start += count * bytes)
          transpose(at[0] + start, count / rows, at[1] + start, rows, rows, count / rows, bytes);
      });
    };
    out_.launch({layout.is_contiguous() ? "to channels-last" : "from channels-last", run}, {from}, {{to}}, {to});
  }

  void read_as_recorded(Operand& operand) {
    const auto found = turned_.find(operand.value);
    if (found == turned_.end()) return;
    Turned& turned = found->second;
    if (turned.copy == kNoValue) convert({operand.value}, turned.copy = out_.add_value(turned.as_recorded));
    operand.value = turned.copy;
  }

  void use_turned(Operand& operand, bool is_written) {
    if (is_whole_turned(operand)) {
      operand.view = out_.layout_of(operand).channels_last();
      if (is_written) turned_.at(operand.value).copy = kNoValue;
      return;
    }
    read_as_recorded(operand);
    if (is_written || operand.value == kNoValue || !is_channels_first(out_.layout_of(operand))) return;
    const ValueId copy = out_.add_value(out_.layout_of(operand).channels_last());
    convert(operand, copy);
    operand = {copy};
  }

  [[nodiscard]] bool joins_region(const Node& node) const {
    if (!follows_its_maps(node)) return false;
    // Only Heddle's own kernel, which is for training, is fast on 1-D maps with their channels last.
    if (aten_name(node).starts_with("native_batch_norm") && out_.layout_of(operand_at(node, 0)).sizes.size() == 3 &&
        !node.arguments[aten_name(node) == "native_batch_norm" ? 5 : 7].constant.toBool()) {
      return false;
    }
    if (node.op->schema().is_mutable()) return is_whole_turned(operand_at(node, 0));
    bool joins = false;
    for_each_operand(node, [&](const Operand& operand) { joins = joins || is_whole_turned(operand); });
    return joins;
  }

  void visit(Node& node) {
    const auto convolution = ConvolutionCall::of(out_.graph(), node);
    const bool turns = convolution ? convolution->way != ConvolutionCall::Way::kNotChannelsLast &&
                                         suits_kernels(out_.graph(), usages_, node)
                                   : joins_region(node);
    // Reads come first, as a write makes a value's copy stale.
    for (const bool written : {false, true}) {
      for (std::size_t i = 0; i < node.arguments.size(); ++i) {
        if (node.arguments[i].is_written != written) continue;
        const bool is_map = turns && (!convolution || i < convolution->weight());
        for (Operand& operand : node.arguments[i].operands)
          is_map ? use_turned(operand, written) : read_as_recorded(operand);
      }
    }
    const bool reduces = aten_name(node) == "mean" || aten_name(node) == "sum";
    std::vector<std::pair<ValueId, ValueId>> to_turn_back;
    for (ValueId& result : std::span(node.results)
                               .first(!turns || reduces ? 0
                                      : convolution     ? 1
                                                        : node.results.size())) {
      if (!usages_.is_used(result) || !out_.graph().values[result].device.is_cpu()) continue;
      const Layout recorded = out_.layout_of({result});
      if (!is_channels_first(recorded) || !usages_[result].stays_within) continue;
      if (is_pinned_[result] || usages_[result].leaves) {
        const ValueId turned = out_.add_value(recorded.channels_last());
        to_turn_back.emplace_back(turned, std::exchange(result, turned));
      } else {
        out_.graph().values[result].layout = recorded.channels_last();
        turned_.emplace(result, Turned{recorded});
      }
    }
    out_.keep(std::move(node));
    for (const auto& [turned, recorded] : to_turn_back) convert({turned}, recorded);
  }

  Rewriter out_;
  Usages usages_;
  /// It is written in a way that depends on its layout.
  std::vector<bool> is_pinned_;
  std::unordered_map<ValueId, Turned> turned_;
};

}  // namespace

void put_channels_last(Graph& graph) { ChannelsLast(graph).run(); }

}  // namespace heddle::graph
