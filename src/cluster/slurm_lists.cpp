#include "cluster/slurm_lists.h"

#include <heddle/error.h>

#include <algorithm>

#include "base/text.h"
#include "os/environment.h"

namespace heddle {

std::string first_slurm_node(std::string_view nodes) {
  const auto malformed = [&] {
    return UsageError(
        concat("[launch] Slurm's node list \"", nodes, "\" is malformed. Set MASTER_ADDR to rank 0's host."));
  };
  std::string name;
  for (std::size_t at = 0; at < nodes.size() && nodes[at] != ','; ++at) {
    if (nodes[at] == ']') throw malformed();
    if (nodes[at] != '[') {
      name += nodes[at];
      continue;
    }
    const std::size_t close = nodes.find(']', at);
    const std::size_t number_end = nodes.find_first_not_of("0123456789", at + 1);
    if (close == std::string_view::npos || number_end == at + 1) throw malformed();
    name += nodes.substr(at + 1, number_end - at - 1);
    at = close;
  }
  if (name.empty()) throw malformed();
  return name;
}

int tasks_on_slurm_node(std::string_view counts, int node) {
  int nodes_to_skip = node;
  for (std::string_view rest = counts; !rest.empty();) {
    const std::string_view item = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(rest.size(), item.size() + 1));
    const std::size_t repeat = item.ends_with(')') ? item.find("(x") : std::string_view::npos;
    const int tasks = parse_integer(item.substr(0, repeat)).value_or(0);
    const int times = repeat == std::string_view::npos
                          ? 1
                          : parse_integer(item.substr(repeat + 2, item.size() - repeat - 3)).value_or(0);
    if (tasks < 1 || times < 1) break;
    if (nodes_to_skip < times) return tasks;
    nodes_to_skip -= times;
  }
  throw UsageError(concat("[launch] Slurm's tasks per node, \"", counts, "\", give no count for node ", node, "."));
}

}  // namespace heddle
