#include "compat/autograd_graph.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

namespace heddle {

std::vector<GraphLeaf> leaves_of(const at::Tensor& loss) {
  using torch::autograd::Node;
  constexpr int kInner = -1;
  std::vector<GraphLeaf> leaves;
  ska::flat_hash_map<const Node*, int> seen;  // to its place in `leaves`
  std::vector<const Node*> unexplored;
  const auto reach = [&](const NodePointer& node, std::uint64_t use) {
    if (!node) return;
    const auto [entry, is_new] = seen.emplace(node.get(), kInner);
    if (!is_new) {
      if (entry->second != kInner) leaves[entry->second].first_use = std::min(leaves[entry->second].first_use, use);
    } else if (const auto* accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(node.get())) {
      entry->second = static_cast<int>(leaves.size());
      leaves.push_back({accumulator->variable, node, use});
    } else {
      unexplored.push_back(node.get());
    }
  };
  reach(torch::autograd::impl::gradient_edge(loss).function, 0);
  while (!unexplored.empty()) {
    const Node* node = unexplored.back();
    unexplored.pop_back();
    for (const auto& edge : node->next_edges()) reach(edge.function, node->sequence_nr());
  }
  return leaves;
}

NodePointer accumulator_of(const at::Tensor& leaf) { return torch::autograd::impl::grad_accumulator(leaf); }

std::string current_backward_function() {
  const auto node = torch::autograd::get_current_node();
  return node ? node->name() : "";
}

bool in_backward_pass() { return torch::autograd::get_current_graph_task_id() != -1; }

}  // namespace heddle
