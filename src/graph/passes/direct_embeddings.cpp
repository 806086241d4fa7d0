// LibTorch clears an embedding's gradient with stores that first fetch each line, and adds each row by a call of an
// operator's loop.

#include "compat/parallel.h"
#include "cpu/column_sums.h"
#include "cpu/zeros.h"
#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"

namespace heddle::graph {
namespace {

Kernel embedding_backward(std::int64_t lookups, std::int64_t rows, std::int64_t width, std::int64_t padding_row) {
  const auto run = [=](Addresses at) {
    const auto* indices = address_as<std::int64_t>(at, 1);
    float* table = address_as(at, 2);
    constexpr std::int64_t kLeastPerThread = 1 << 15;
    in_parallel(rows, rows / threads_for((rows + lookups) * width, kLeastPerThread),
                [&](std::int64_t first, std::int64_t end) {
                  clear_floats(table + (first * width), (end - first) * width);
                  for (std::int64_t i = 0; i < lookups; ++i) {
                    if (indices[i] < first || indices[i] >= end || indices[i] == padding_row) continue;
                    add_floats(address_as(at, 0) + (i * width), width, table + (indices[i] * width));
                  }
                });
  };
  return {"embedding backward", run};
}

}  // namespace

void call_embeddings_directly(Graph& graph) {
  lower_operators(graph, [](Rewriter& out, const Node& node, const Usages& /*usages*/) {
    if (aten_name(node) != "embedding_dense_backward" || node.arguments[4].constant.toBool()) return false;
    const Layout gradient = out.layout_of(operand_at(node, 0));
    const Layout indices = out.layout_of(operand_at(node, 1));
    const Layout table = out.layout_of({node.results[0]});
    if (gradient.dtype != at::kFloat || indices.dtype != at::kLong || !gradient.is_contiguous() ||
        !indices.is_contiguous() || !table.is_contiguous())
      return false;
    out.replace(node, embedding_backward(indices.elements(), table.sizes[0], table.sizes[1],
                                         node.arguments[3].constant.toInt()));
    return true;
  });
}

}  // namespace heddle::graph
