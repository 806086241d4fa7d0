#include <string_view>
#include <unordered_map>

#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"

namespace heddle::graph {

void place_results_for_routines(Graph& graph) {
  const Usages usages(graph);
  // A routine offers memory only while the one whose body it is in runs.
  for (std::int32_t owner = 0; owner < std::ssize(graph.nodes); owner += 1 + graph.nodes[owner].body) {
    const std::span body = std::span(graph.nodes).subspan(owner + 1, graph.nodes[owner].body);
    std::unordered_map<std::string_view, int> calls;
    for (const Node& node : body) {
      if (node.routine) ++calls[node.routine->name];
    }
    for (const Node& node : body) {
      // Two calls would offer the same memory.
      if (!node.routine || !node.routine->offer_memory || calls[node.routine->name] > 1) continue;
      const Operand& given = operand_at(node, 0);
      const Usage& usage = usages[given.value];
      const Layout& layout = graph.layout_of(given);
      if (usage.maker <= owner || !graph.nodes[usage.maker].kernel || &graph.nodes[usage.last_user] != &node ||
          usage.is_output || layout.offset != 0 || layout.bytes() != graph.layout_of({given.value}).bytes()) {
        continue;
      }
      graph.values[given.value].placed_by = [routine = node.routine, layout] {
        const at::Tensor offered = routine->offer_memory();
        return layout.fits(offered) ? offered : at::Tensor();
      };
    }
  }
}

}  // namespace heddle::graph
