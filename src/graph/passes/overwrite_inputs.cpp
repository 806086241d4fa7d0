// A kernel's result goes where an input was that it uses last: that memory is still in the cache.

#include <algorithm>

#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"

namespace heddle::graph {

void overwrite_inputs(Graph& graph) {
  const Usages usages(graph);
  std::vector<std::vector<Kernel::Pair>> chosen(graph.nodes.size());
  for (std::int32_t index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    if (!node.kernel) continue;
    for (const Kernel::Pair& pair : node.kernel->may_share) {
      const Operand& read = node.arguments[0].operands[pair.read];
      const ValueId written = node.arguments[1].operands[pair.written].value;
      const Usage& usage = usages[read.value];
      int mentions = 0;
      for_each_operand(node, [&](const Operand& operand) { mentions += operand.value == read.value ? 1 : 0; });
      const bool dies = usage.maker >= 0 && usage.last_user == index && mentions == 1 &&
                        usage.owner == Usage::Owner::kGraph && !usage.leaves;
      const bool is_new = usages[written].maker == index && !graph.values[written].placed_by;
      const bool fits = usage.stays_within && graph.layout_of(read).offset == 0 &&
                        graph.layout_of({read.value}).bytes() == graph.layout_of({written}).bytes();
      const auto is_taken = [&](const Kernel::Pair& other) {
        return other.read == pair.read || other.written == pair.written;
      };
      if (dies && is_new && fits && std::ranges::none_of(chosen[index], is_taken)) chosen[index].push_back(pair);
    }
  }
  Rewriter out(graph);
  out.run([&](Node& node, std::size_t index) {
    for (const Kernel::Pair& pair : chosen[index]) {
      const ValueId old = node.arguments[0].operands[pair.read].value;
      Operand& written = node.arguments[1].operands[pair.written];
      std::erase(node.results, written.value);
      out.merge(written.value, old);
      written = {old, out.layout_of(written)};
    }
    out.keep(std::move(node));
  });
}

}  // namespace heddle::graph
