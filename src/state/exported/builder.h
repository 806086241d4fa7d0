#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "graph/graph.h"
#include "state/exported/setting.h"

namespace heddle::exported {

/// What is known of a value before the graph runs.
struct Facts {
  bool is_tensor = false;
  /// In the export.
  std::optional<c10::ScalarType> dtype = {};
  /// Its place among the program's inputs, if it is a parameter, a buffer or a constant.
  std::optional<std::size_t> weight = {};
  /// It depends on a parameter or on a real-valued argument, unlike a mask or a table of positions.
  bool is_activation = false;
};

/// Empty unless the argument is a tensor that the graph describes.
std::optional<c10::ScalarType> dtype_in(const pt2::Graph& graph, const pt2::Argument& argument);

/// Builds one `graph::Graph` from values that have the names of an archive's graph.
class Builder {
 public:
  explicit Builder(const pt2::Graph& source) : source_(source) {}

  [[nodiscard]] const pt2::Graph& source() const { return source_; }
  [[nodiscard]] const Facts& facts_of(const graph::Operand& operand) const;

  void add_input(const pt2::Argument& input, Facts facts);
  /// For a value, a number or None. Throws `Damaged` for anything else.
  graph::Operand operand_for(const pt2::Argument& argument);
  graph::ValueId add_value(const Facts& facts);
  /// A value for each of the node's outputs, those in lists too.
  std::vector<graph::ValueId> add_results(const pt2::Node& node, bool are_activations);
  void bind(const pt2::Reference& name, graph::ValueId value) { values_[name.name] = value; }

  void add_node(graph::Node node) { graph_.nodes.push_back(std::move(node)); }
  void call(graph::Routine routine, const std::vector<graph::Operand>& arguments, std::vector<graph::ValueId> results,
            std::int32_t body = 0);
  void add_output(const graph::Operand& output) { graph_.outputs.push_back(output); }

  graph::Graph finish() && { return std::move(graph_); }

 private:
  graph::ValueId add_named(const pt2::Argument& argument, Facts facts);

  const pt2::Graph& source_;
  graph::Graph graph_ = {.is_above_autograd = true};
  std::vector<Facts> facts_;
  std::unordered_map<std::string_view, graph::ValueId> values_;
};

}  // namespace heddle::exported
