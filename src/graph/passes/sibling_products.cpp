// Autograd sums a shared weight's gradient as `sum += left * right`, once for each use. With the thin factors copied
// side by side, one product does the work of many, and reads and writes the large sum once.

#include <unordered_map>

#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"
#include "graph/passes/usage.h"

namespace heddle::graph {
namespace {

/// Deep enough for a product's full speed. It also bounds the copies' memory.
constexpr std::int64_t kStackDepth = 256;

/// If the node adds the whole result of a thin `mm` to something, and nothing else uses that result, the `mm`'s
/// position.
std::optional<std::size_t> added_product(const Graph& graph, const Usages& usages, const Node& node) {
  if ((aten_name(node) != "add" && aten_name(node) != "add_") || node.op->operator_name().overload_name != "Tensor" ||
      !node.arguments[2].constant.toScalar().equal(1) || !suits_kernels(graph, usages, node)) {
    return std::nullopt;
  }
  const Operand& sum = operand_at(node, 0);
  const Operand& term = operand_at(node, 1);
  const Usage& usage = usages[term.value];
  if (usage.uses != 1 || usage.maker < 0 || usages[sum.value].owner != Usage::Owner::kGraph) return std::nullopt;
  const Node& product = graph.nodes[usage.maker];
  if (aten_name(product) != "mm" || product.arguments.size() != 2 || !suits_kernels(graph, usages, product))
    return std::nullopt;
  const Layout& whole = graph.layout_of({term.value});
  const Layout& added = graph.layout_of(term);
  const std::int64_t depth = graph.layout_of(operand_at(product, 0)).sizes[1];
  const bool is_thin = 2 * depth <= kStackDepth && depth * (whole.sizes[0] + whole.sizes[1]) <= 2 * whole.elements();
  const bool fits = added.has_places_of(graph.layout_of(sum)) &&
                    (added.has_places_of(whole) || added.has_places_of(whole.transposed()));
  return is_thin && fits ? std::optional<std::size_t>(usage.maker) : std::nullopt;
}

/// Turns `next = sum + product` into `sum += product` where that was the last use of `sum`.
void add_products_in_place(Graph& graph) {
  const Usages usages(graph);
  std::vector<bool> reuses(graph.nodes.size());
  for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    if (aten_name(node) != "add" || !added_product(graph, usages, node)) continue;
    const Operand& sum = operand_at(node, 0);
    const Usage& usage = usages[sum.value];
    reuses[index] = usage.maker >= 0 && usage.last_user == static_cast<std::int32_t>(index) && !usage.leaves &&
                    graph.layout_of(sum).has_places_of(graph.layout_of({node.results[0]})) &&
                    graph.layout_of(sum).bytes() == graph.layout_of({sum.value}).bytes();
  }
  Rewriter out(graph);
  out.run([&](Node& node, std::size_t index) {
    if (!reuses[index]) return out.keep(std::move(node));
    const Operand sum = operand_at(node, 0);  // a copy, as the next line replaces it
    node.arguments[0] = tensor_argument({sum.value, out.layout_of(sum)}, /*is_written=*/true);
    out.call("add_.Tensor", std::move(node.arguments));
    out.merge(node.results[0], sum.value);
  });
}

/// Products that go into one sum, with no other use of the sum between them.
struct Stack {
  /// Of the sum, and of each product's result.
  Layout sum;
  Layout result;
  std::int64_t depth = 0;
  std::int32_t count = 0;
  std::size_t last_product = 0;
  std::size_t last_addition = 0;
  /// [depth, rows] and [depth, columns].
  std::array<ValueId, 2> factors = {kNoValue, kNoValue};
  std::int64_t filled = 0;
};

/// For each node, the stack that it is a product or an addition of.
std::vector<std::shared_ptr<Stack>> find_stacks(const Graph& graph) {
  const Usages usages(graph);
  std::vector<std::shared_ptr<Stack>> stacks(graph.nodes.size());
  std::unordered_map<ValueId, std::shared_ptr<Stack>> open;
  for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const auto product = aten_name(node) == "add_" ? added_product(graph, usages, node) : std::nullopt;
    if (!product) {
      for_each_operand(node, [&](const Operand& operand) { open.erase(operand.value); });
      continue;
    }
    const Layout& sum = graph.layout_of(operand_at(node, 0));
    const Layout& result = graph.layout_of({graph.nodes[*product].results[0]});
    std::shared_ptr<Stack>& stack = open[operand_at(node, 0).value];
    if (!stack || stack->depth >= kStackDepth || *product < stack->last_product || !sum.has_places_of(stack->sum) ||
        !result.has_places_of(stack->result))
      stack = std::make_shared<Stack>(Stack{sum, result});
    stack->depth += graph.layout_of(operand_at(graph.nodes[*product], 0)).sizes[1];
    ++stack->count;
    stacks[stack->last_product = *product] = stacks[stack->last_addition = index] = stack;
  }
  return stacks;
}

void copy_factors(Rewriter& out, const Node& product, Stack& stack) {
  std::int64_t depth = 0;
  for (const int side : {0, 1}) {
    const Operand& factor = operand_at(product, side);
    const Layout from = side == 0 ? out.layout_of(factor).transposed() : out.layout_of(factor);
    if (stack.filled == 0)
      out.allocate(stack.factors[side] = out.add_value(Layout::contiguous(from.dtype, {stack.depth, from.sizes[1]})));
    depth = from.sizes[0];
    out.copy({factor.value, from},
             {stack.factors[side], out.layout_of({stack.factors[side]}).narrowed(0, stack.filled, depth)});
  }
  stack.filled += depth;
}

}  // namespace

void stack_sibling_products(Graph& graph) {
  constexpr int kLeastInStack = 3;
  add_products_in_place(graph);
  const std::vector<std::shared_ptr<Stack>> stacks = find_stacks(graph);
  Rewriter out(graph);
  out.run([&](Node& node, std::size_t index) {
    Stack* stack = stacks[index].get();
    if (stack == nullptr || stack->count < kLeastInStack || index == stack->last_addition)
      return out.keep(std::move(node));
    if (aten_name(node) == "mm") copy_factors(out, node, *stack);
    if (index != stack->last_product) return;
    const auto [left, right] = stack->factors;
    out.call("mm", {tensor_argument({left, out.layout_of({left}).transposed()}), tensor_argument({right})},
             node.results[0]);
  });
}

}  // namespace heddle::graph
