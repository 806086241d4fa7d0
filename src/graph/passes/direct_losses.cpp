#include <ATen/core/Reduction.h>

#include "cpu/small_losses.h"
#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"

namespace heddle::graph {
namespace {

/// Empty unless all the node's tensors are contiguous, and the one at `position` is a small fp32 matrix.
std::optional<Scores> scores_of(const Graph& graph, const Node& node, std::size_t position) {
  bool fits = true;
  const auto check = [&](const Operand& operand) {
    const Layout& layout = graph.layout_of(operand);
    fits = fits && layout.is_contiguous() && (layout.dtype == at::kFloat || layout.dtype == at::kLong);
  };
  for_each_operand(node, check);
  for (const ValueId result : node.results) check({result});
  const Layout& scores = graph.layout_of(operand_at(node, position));
  if (!fits || scores.sizes.size() != 2 || scores.elements() > Scores::kMostElements) return std::nullopt;
  return Scores{scores.sizes[0], scores.sizes[1]};
}

bool lower_log_softmax(Rewriter& out, const Node& node, bool is_backward) {
  const auto found = scores_of(out.graph(), node, 0);
  if (!found || node.arguments[is_backward ? 2 : 1].constant.toInt() % 2 == 0) return false;
  const auto forward = [shape = *found](Addresses at) { log_softmax(shape, address_as(at, 0), address_as(at, 1)); };
  const auto backward = [shape = *found](Addresses at) {
    log_softmax_backward(shape, address_as(at, 0), address_as(at, 1), address_as(at, 2));
  };
  out.replace(node, is_backward ? Kernel{"log-softmax backward", backward} : Kernel{"log-softmax", forward});
  return true;
}

bool lower_likelihood(Rewriter& out, const Node& node, bool is_backward) {
  // After the scores come the classes, their weights, the reduction and the ignored class.
  const std::size_t scores = is_backward ? 1 : 0;
  const auto shape = scores_of(out.graph(), node, scores);
  const std::int64_t reduction = node.arguments[scores + 3].constant.toInt();
  if (!shape || operand_at(node, scores + 2).value != kNoValue || reduction == at::Reduction::None) return false;
  const LikelihoodLoss loss{*shape, node.arguments[scores + 4].constant.toInt(), reduction == at::Reduction::Mean};
  const auto forward = [loss](Addresses at) {
    loss.forward(address_as(at, 0), address_as<std::int64_t>(at, 1), *address_as(at, 2), *address_as(at, 3));
  };
  const auto backward = [loss](Addresses at) {
    loss.backward(*address_as(at, 0), address_as<std::int64_t>(at, 2), *address_as(at, 3), address_as(at, 4));
  };
  out.replace(node, is_backward ? Kernel{"likelihood loss backward", backward} : Kernel{"likelihood loss", forward});
  return true;
}

}  // namespace

void call_losses_directly(Graph& graph) {
  lower_operators(graph, [](Rewriter& out, const Node& node, const Usages& /*usages*/) {
    const std::string_view name = aten_name(node);
    if (name == "_log_softmax" || name == "_log_softmax_backward_data")
      return lower_log_softmax(out, node, name != "_log_softmax");
    return (name == "nll_loss_forward" || name == "nll_loss_backward") &&
           lower_likelihood(out, node, name == "nll_loss_backward");
  });
}

}  // namespace heddle::graph
