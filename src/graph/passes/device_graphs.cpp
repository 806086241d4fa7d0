// Cuts a graph into segments that a device can capture, with the host's work between them.

#include <algorithm>
#include <unordered_map>

#include "compat/operators.h"
#include "compat/storage.h"
#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"
#include "graph/passes/usage.h"
#include "graph/replayed_segments.h"

namespace heddle::graph {
namespace {

/// Its CUDA kernel is known never to wait for the device, which would end a capture.
bool only_launches(const Node& node) {
  static constexpr auto kNames = std::to_array<std::string_view>({"_adaptive_avg_pool2d",
                                                                  "_adaptive_avg_pool2d_backward",
                                                                  "_log_softmax",
                                                                  "_log_softmax_backward_data",
                                                                  "_softmax",
                                                                  "_softmax_backward_data",
                                                                  "_thnn_fused_gru_cell",
                                                                  "_thnn_fused_gru_cell_backward",
                                                                  "_thnn_fused_lstm_cell",
                                                                  "_thnn_fused_lstm_cell_backward_impl",
                                                                  "_to_copy",
                                                                  "addmm",
                                                                  "amax",
                                                                  "amin",
                                                                  "arange",
                                                                  "argmax",
                                                                  "argmin",
                                                                  "avg_pool2d",
                                                                  "avg_pool2d_backward",
                                                                  "baddbmm",
                                                                  "bmm",
                                                                  "cat",
                                                                  "convolution",
                                                                  "convolution_backward",
                                                                  "copy_",
                                                                  "cudnn_batch_norm",
                                                                  "cudnn_batch_norm_backward",
                                                                  "elu_backward",
                                                                  "embedding",
                                                                  "embedding_dense_backward",
                                                                  "empty",
                                                                  "empty_like",
                                                                  "fill_",
                                                                  "full",
                                                                  "full_like",
                                                                  "gather",
                                                                  "hardtanh_backward",
                                                                  "huber_loss",
                                                                  "huber_loss_backward",
                                                                  "index_select",
                                                                  "leaky_relu_",
                                                                  "leaky_relu_backward",
                                                                  "linalg_vector_norm",
                                                                  "max_pool2d_with_indices",
                                                                  "max_pool2d_with_indices_backward",
                                                                  "mean",
                                                                  "mm",
                                                                  "mse_loss",
                                                                  "mse_loss_backward",
                                                                  "native_batch_norm",
                                                                  "native_batch_norm_backward",
                                                                  "native_dropout",
                                                                  "native_dropout_backward",
                                                                  "native_group_norm",
                                                                  "native_group_norm_backward",
                                                                  "native_layer_norm",
                                                                  "native_layer_norm_backward",
                                                                  "new_zeros",
                                                                  "nll_loss_backward",
                                                                  "nll_loss_forward",
                                                                  "normal_",
                                                                  "ones",
                                                                  "ones_like",
                                                                  "rand",
                                                                  "rand_like",
                                                                  "randn",
                                                                  "randn_like",
                                                                  "scalar_tensor",
                                                                  "select_backward",
                                                                  "slice_backward",
                                                                  "smooth_l1_loss",
                                                                  "smooth_l1_loss_backward",
                                                                  "softplus_backward",
                                                                  "stack",
                                                                  "sum",
                                                                  "uniform_",
                                                                  "zero_",
                                                                  "zeros",
                                                                  "zeros_like"});
  const std::string_view name = aten_name(node);
  if (name.empty() || !node.numbers.empty() || has_out_argument(node.op->schema())) return false;
  if (name.starts_with("masked_fill")) return node.op->operator_name().overload_name == "Scalar";
  return (is_pointwise(*node.op) && !reads_values_on_the_host(*node.op)) ||
         std::ranges::find(kNames, name) != kNames.end();
}

/// Moves the routines that can wait past the operators that follow them, so that segments are long.
void delay_routines(Graph& graph) {
  constexpr std::int64_t kMostWaitingBytes = std::int64_t{8} << 20;  // buckets should still leave during backward
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  std::vector<bool> follows_body(nodes.size() + 1);
  std::vector<Node> waiting;
  std::int64_t bytes = 0;
  const auto release = [&] {
    std::ranges::move(waiting, std::back_inserter(graph.nodes));
    waiting.clear();
    bytes = 0;
  };
  std::vector<std::size_t> given_at(graph.values.size());  // the position of the last routine that takes it, plus 1
  std::size_t first_waiting = 0;
  for (std::size_t index = 0; index < nodes.size(); ++index) {
    Node& node = nodes[index];
    follows_body[index + 1 + node.body] = follows_body[index + 1 + node.body] || node.body > 0;
    const bool can_wait = node.routine && node.routine->can_wait;
    bool must_release = follows_body[index] || bytes > kMostWaitingBytes || (node.routine && !can_wait);
    for_each_written(
        node, [&](const Operand& operand) { must_release = must_release || given_at[operand.value] > first_waiting; });
    if (must_release) {
      release();
      first_waiting = index;
    }
    for_each_operand(node, [&](const Operand& operand) {
      if (!can_wait) return;
      given_at[operand.value] = index + 1;
      bytes += graph.layout_of(operand).bytes();
    });
    (can_wait ? waiting : graph.nodes).push_back(std::move(node));
  }
  release();
}

class Segmenter {
 public:
  Segmenter(Graph& graph, const DeviceGraphPools::Entry& device)
      : out_(graph),
        usages_(graph),
        device_(device.stream.device()),
        segments_(std::make_shared<ReplayedSegments>(device)),
        is_fixed_(graph.values.size()) {
    for (ValueId value = 0; value < std::ssize(graph.values); ++value)
      is_fixed_[value] = usages_[value].owner == Usage::Owner::kCapture;
  }

  void run() {
    const auto visit = [&](Node& node, std::size_t index) {
      if (!can_capture(node)) {
        close();
        return out_.keep(std::move(node));
      }
      if (open_.empty()) first_ = static_cast<std::int32_t>(index);
      open_.push_back(std::move(node));
    };
    out_.run(visit, [&] { close(); });
  }

 private:
  [[nodiscard]] bool is_made_in_segment(ValueId value) const {
    return !open_.empty() && usages_[value].maker >= first_;
  }

  [[nodiscard]] bool can_capture(const Node& node) const {
    if (!only_launches(node)) return false;
    bool can =
        std::ranges::none_of(node.arguments, [](const Argument& argument) { return argument.constant.isGenerator(); });
    const auto is_on_device = [&](ValueId value) {
      return out_.graph().values[value].device == device_ && (is_fixed_[value] || usages_[value].stays_within);
    };
    for_each_operand(node, [&](const Operand& operand) {
      const at::Tensor& constant = out_.graph().values[operand.value].constant;
      can = can &&
            (constant.defined() ? is_wrapped_number(constant) && is_pointwise(*node.op) : is_on_device(operand.value));
    });
    for_each_written(node, [&](const Operand& operand) {
      can = can && (is_fixed_[operand.value] || is_made_in_segment(operand.value));
    });
    return can &&
           std::ranges::all_of(node.results, [&](ValueId value) { return value == kNoValue || is_on_device(value); });
  }

  void close() {
    constexpr std::size_t kLeastOperators = 4;  // a replay and its copies are up to three launches
    if (open_.size() >= kLeastOperators) emit_segment();
    for (Node& node : open_) out_.keep(std::move(node));
    open_.clear();
  }

  void emit_segment() {
    const Graph& whole = out_.graph();
    Graph part;
    Node call;
    std::vector<ReplayedSegments::Input> inputs;
    std::vector<bool> leave;
    std::unordered_map<ValueId, ValueId> renamed;
    std::unordered_map<ValueId, std::size_t> input_of;
    const auto rename = [&](ValueId& value) {
      const auto [entry, is_new] = renamed.emplace(value, part.values.size());
      if (is_new) part.values.push_back(whole.values[value]);
      value = entry->second;
    };
    const std::int32_t end = first_ + static_cast<std::int32_t>(open_.size());
    for (Node& node : open_) {
      for (Argument& argument : node.arguments) {
        for (Operand& operand : argument.operands) {
          const ValueId value = operand.value;
          if (value == kNoValue) continue;
          rename(operand.value);
          if (is_made_in_segment(value) || whole.values[value].constant.defined()) continue;
          if (input_of.emplace(value, inputs.size()).second) {
            inputs.push_back({is_fixed_[value], false});
            part.inputs.push_back(operand.value);
            call.arguments.push_back(tensor_argument({value}));
          }
          inputs[input_of[value]].is_written |= argument.is_written;
        }
      }
      for (ValueId& result : node.results) {
        const ValueId value = result;
        if (value == kNoValue) continue;
        rename(result);
        if (!usages_[value].leaves && usages_[value].last_user < end) continue;
        part.outputs.push_back({result});
        call.results.push_back(value);
        leave.push_back(usages_[value].leaves);
        is_fixed_[value] = !usages_[value].leaves;
      }
    }
    const std::string name = "device graph of " + std::to_string(open_.size()) + " operators";
    part.nodes = std::exchange(open_, {});
    const auto run = [segments = segments_, number = segments_->add(std::move(part), std::move(inputs),
                                                                    std::move(leave))](Invocation& invocation) {
      invocation.results = segments->run(number, std::move(invocation.arguments));
    };
    call.routine = std::make_shared<const Routine>(Routine{name, run});
    out_.keep(std::move(call));
  }

  Rewriter out_;
  Usages usages_;
  c10::Device device_;
  std::shared_ptr<ReplayedSegments> segments_;
  std::vector<bool> is_fixed_;
  /// The nodes of the next segment, which start at `first_`.
  std::vector<Node> open_;
  std::int32_t first_ = 0;
};

}  // namespace

void use_device_graphs(Graph& graph, DeviceGraphPools& pools) {
  // A graph's memory stays reserved, and in a step so large, launches no longer count.
  constexpr std::int64_t kMostBytes = std::int64_t{512} << 20;
  const auto on_device = std::ranges::find_if(graph.values, [](const Value& value) { return !value.device.is_cpu(); });
  const DeviceGraphPools::Entry* device = on_device != graph.values.end() ? pools.find(on_device->device) : nullptr;
  if (device == nullptr || Runner(graph).peak_bytes() > kMostBytes) return;
  delay_routines(graph);
  Segmenter(graph, *device).run();
}

}  // namespace heddle::graph
