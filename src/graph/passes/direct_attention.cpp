#include "cpu/attention_kernel.h"
#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"

namespace heddle::graph {
namespace {

bool lower_attention(Rewriter& out, const Node& node, const Usages& /*usages*/) {
  const bool is_backward = aten_name(node) == "_scaled_dot_product_flash_attention_for_cpu_backward";
  if (!is_backward && aten_name(node) != "_scaled_dot_product_flash_attention_for_cpu") return false;
  const auto position = [&](const char* name) { return node.op->schema().argumentIndexWithName(name).value(); };
  const auto operand = [&](const char* name) { return operand_at(node, position(name)); };
  const auto constant = [&](const char* name) { return node.arguments[position(name)].constant; };
  // In the kernel's order, in which what it writes comes last.
  std::vector<Operand> reads = {operand("query"), operand("key"), operand("value"), operand("attn_mask")};
  if (is_backward) reads.insert(reads.end(), {operand("logsumexp"), operand("out"), operand("grad_out")});
  std::vector<Operand> writes = results_of(node);
  if (!is_backward) std::swap(writes[0], writes[1]);
  const auto shape =
      Attention::of(out.layout_of(reads[0]).sizes, out.layout_of(reads[1]).sizes, out.layout_of(reads[2]).sizes,
                    constant("is_causal").toBool(), constant("scale").toOptional<double>());
  if (!shape || constant("dropout_p").toDouble() != 0) return false;

  Attention::Arrays arrays;
  for (std::size_t i = 0; i < reads.size() + writes.size(); ++i) {
    const Operand& each = i < reads.size() ? reads[i] : writes[i - reads.size()];
    if (each.value == kNoValue && i == Attention::kMask) continue;
    if (each.value == kNoValue) return false;
    Layout layout = out.layout_of(each);
    if (i == Attention::kMask)
      layout = layout.broadcast_to({shape->samples, shape->heads, shape->queries, shape->keys});
    if (layout.dtype != at::kFloat || (i >= reads.size() && i != Attention::kLogSums && layout.strides[3] != 1))
      return false;
    std::ranges::copy(layout.strides, arrays[i].strides.begin());
  }
  const auto run = [shape = *shape, arrays, is_backward](Addresses at) {
    Attention::Arrays placed = arrays;
    for (std::size_t i = 0; i < at.size(); ++i) placed[i].data = address_as(at, i);
    is_backward ? shape.backward(placed) : shape.forward(placed);
  };
  out.launch({is_backward ? "attention backward" : "attention", run}, std::move(reads), std::move(writes),
             node.results);
  return true;
}

}  // namespace

void call_attention_directly(Graph& graph) { lower_operators(graph, lower_attention); }

}  // namespace heddle::graph
