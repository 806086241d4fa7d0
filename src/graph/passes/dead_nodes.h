#pragma once

#include "graph/graph.h"

namespace heddle::graph {

/// Removes the nodes that have no effect but results which nothing uses.
void remove_dead_nodes(Graph& graph);

}  // namespace heddle::graph
