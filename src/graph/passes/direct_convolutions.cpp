#include <algorithm>

#include "cpu/direct_convolution.h"
#include "cpu/winograd.h"
#include "graph/passes/convolution_call.h"
#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"
#include "graph/passes/usage.h"

namespace heddle::graph {
namespace {

using Way = ConvolutionCall::Way;

class ConvolutionLowering {
 public:
  ConvolutionLowering(Rewriter& out, const Usages& usages, const Node& node, const ConvolutionCall& call)
      : out_(out),
        node_(node),
        call_(call),
        input_(operand_at(node, call.input())),
        weight_(operand_at(node, call.weight())) {
    for (std::size_t i = 0; i < node.results.size(); ++i)
      results_.at(i) = usages.is_used(node.results[i]) ? node.results[i] : kNoValue;
  }

  [[nodiscard]] bool is_possible() const {
    const auto is = [&](const Operand& operand, bool (Layout::*order)() const) {
      if (operand.value == kNoValue) return true;
      const Layout layout = out_.layout_of(operand);
      return layout.dtype == out_.layout_of(input_).dtype && (layout.*order)();
    };
    const auto are_maps = {input_, operand_at(node_, 0), Operand{results_[0]}};
    const auto are_weights = {Operand{results_[1]}, call_.is_backward ? Operand{results_[2]} : operand_at(node_, 2)};
    return call_.way != Way::kOperator && call_.way != Way::kNotChannelsLast &&
           std::ranges::all_of(are_maps, [&](const Operand& map) { return is(map, &Layout::is_channels_last); }) &&
           std::ranges::all_of(are_weights, [&](const Operand& weight) { return is(weight, &Layout::is_contiguous); });
  }

  void emit() {
    if (call_.way == Way::kProduct) emit_products();
    if (call_.way == Way::kWinograd) emit_kernels<WinogradConvolution>("Winograd convolution");
    if (call_.way == Way::kDirect) emit_kernels<DirectConvolution>("convolution");
    if (results_[2] == kNoValue) return;
    const std::vector<std::int64_t> rows = {0};
    out_.call("sum.dim_IntList",
              {tensor_argument(matrix(operand_at(node_, 0), call_.filters)), constant_argument(rows),
               constant_argument(false), constant_argument({})},
              results_[2]);
  }

 private:
  [[nodiscard]] Operand matrix(const Operand& dense, std::int64_t columns, bool transposes = false) const {
    const Layout layout = out_.layout_of(dense);
    Layout view = Layout::contiguous(layout.dtype, {layout.elements() / columns, columns});
    view.offset = layout.offset;
    return {dense.value, transposes ? view.transposed() : view};
  }

  void emit_product(const Operand& addend, const Operand& left, const Operand& right, ValueId result) {
    if (result == kNoValue) return;
    const ValueId product =
        out_.add_value(Layout::contiguous(left.view->dtype, {left.view->sizes[0], right.view->sizes[1]}));
    if (addend.value == kNoValue) {
      out_.call("mm", {tensor_argument(left), tensor_argument(right)}, product);
    } else {
      out_.call("addmm",
                {tensor_argument(addend), tensor_argument(left), tensor_argument(right), constant_argument(1),
                 constant_argument(1)},
                product);
    }
    out_.merge(result, product);
  }

  void emit_products() {
    const std::int64_t channels = call_.shape.channels;
    if (!call_.is_backward)
      return emit_product(operand_at(node_, 2), matrix(input_, channels), matrix(weight_, channels, true), results_[0]);
    const Operand& gradient = operand_at(node_, 0);
    emit_product({}, matrix(gradient, call_.filters), matrix(weight_, channels), results_[0]);
    emit_product({}, matrix(gradient, call_.filters, true), matrix(input_, channels), results_[1]);
  }

  template <class Convolution>
  void emit_kernels(const std::string& name) {
    const auto kernel = std::make_shared<const Convolution>(call_.shape, call_.filters);
    const auto launch = [&](const char* pass, const auto& run, std::vector<Operand> reads, ValueId result) {
      if (result != kNoValue) out_.launch({name + pass, run}, std::move(reads), {{result}}, {result});
    };
    if (!call_.is_backward) {
      const auto run = [kernel](Addresses at) {
        kernel->forward(address_as(at, 0), address_as(at, 1), address_as(at, 2), address_as(at, 3));
      };
      return launch("", run, {input_, weight_, operand_at(node_, 2)}, results_[0]);
    }
    const auto to_input = [kernel](Addresses at) {
      kernel->backward_to_input(address_as(at, 0), address_as(at, 1), address_as(at, 2));
    };
    const auto to_weight = [kernel](Addresses at) {
      kernel->backward_to_weight(address_as(at, 0), address_as(at, 1), address_as(at, 2));
    };
    launch(" backward to the weight", to_weight, {operand_at(node_, 0), input_}, results_[1]);
    launch(" backward to the input", to_input, {operand_at(node_, 0), weight_}, results_[0]);
  }

  Rewriter& out_;
  const Node& node_;
  const ConvolutionCall& call_;
  Operand input_;
  Operand weight_;
  /// Those that are used.
  std::array<ValueId, 3> results_ = {kNoValue, kNoValue, kNoValue};
};

}  // namespace

void call_convolutions_directly(Graph& graph) {
  lower_operators(graph, [](Rewriter& out, const Node& node, const Usages& usages) {
    const auto call = ConvolutionCall::of(out.graph(), node);
    if (!call) return false;
    ConvolutionLowering lowering(out, usages, node, *call);
    if (!lowering.is_possible()) return false;
    lowering.emit();
    return true;
  });
}

}  // namespace heddle::graph
