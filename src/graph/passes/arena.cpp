#include <unordered_map>

#include "graph/passes/passes.h"
#include "graph/passes/usage.h"

namespace heddle::graph {

void plan_arena(Graph& graph) {
  // Allocating a larger value costs little beside filling it, and the arena is held for the whole call.
  constexpr std::int64_t kMostValueBytes = std::int64_t{16} << 10;
  constexpr std::int64_t kMostArenaBytes = std::int64_t{256} << 10;
  constexpr std::int64_t kAlignment = 64;

  const Usages usages(graph);
  std::vector<bool> needs_own_storage(graph.values.size());
  for (const Node& node : graph.nodes) {
    // An operator may resize what it writes.
    if (node.op) for_each_written(node, [&](const Operand& operand) { needs_own_storage[operand.value] = true; });
  }
  const auto room_for = [&](ValueId value) {
    return (graph.layout_of({value}).bytes() + kAlignment - 1) / kAlignment * kAlignment;
  };
  std::unordered_map<std::int64_t, std::vector<std::int64_t>> spare;  // offsets, by size
  std::vector<bool> is_placed(graph.values.size());
  for (std::int32_t index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    for (const ValueId value : std::span(node.results).first(node.kernel ? node.results.size() : 0)) {
      const std::int64_t room = room_for(value);
      if (room > kMostValueBytes || needs_own_storage[value] || usages[value].leaves) continue;
      std::vector<std::int64_t>& offsets = spare[room];
      if (offsets.empty() && graph.arena_bytes + room > kMostArenaBytes) continue;
      if (offsets.empty()) offsets.push_back(std::exchange(graph.arena_bytes, graph.arena_bytes + room));
      graph.values[value].arena_offset = offsets.back();
      offsets.pop_back();
      is_placed[value] = true;
    }
    for_each_operand(node, [&](const Operand& operand) {
      if (!is_placed[operand.value] || usages[operand.value].last_user != index) return;
      is_placed[operand.value] = false;
      spare[room_for(operand.value)].push_back(*graph.values[operand.value].arena_offset);
    });
  }
}

}  // namespace heddle::graph
