#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"

namespace heddle::graph {

/// The shortest text that gives the number back.
std::string text_of_number(double number);

/// A line for the inputs, one for each node, and one for the outputs. Graphs with the same lines do the same.
std::vector<std::string> lines_of(const Graph& graph);

}  // namespace heddle::graph
