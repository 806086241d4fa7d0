#include "state/exported/builder.h"

#include "checkpoint/local_shard.h"
#include "compat/storage.h"
#include "state/exported/constants.h"

namespace heddle::exported {

std::optional<c10::ScalarType> dtype_in(const pt2::Graph& graph, const pt2::Argument& argument) {
  const auto* reference = argument.as<pt2::Reference>();
  const auto form = reference != nullptr ? graph.forms.find(reference->name) : graph.forms.end();
  if (form == graph.forms.end() || form->second.dtype == nullptr) return {};
  return checkpoint::scalar_type_of(*form->second.dtype);
}

const Facts& Builder::facts_of(const graph::Operand& operand) const {
  static const Facts kNothing;
  return operand.value == graph::kNoValue ? kNothing : facts_[operand.value];
}

graph::ValueId Builder::add_value(const Facts& facts) {
  graph_.values.emplace_back();
  facts_.push_back(facts);
  return static_cast<graph::ValueId>(facts_.size() - 1);
}

graph::ValueId Builder::add_named(const pt2::Argument& argument, Facts facts) {
  const auto* reference = argument.as<pt2::Reference>();
  if (reference == nullptr) return add_value({});
  facts.is_tensor = reference->is_tensor;
  facts.dtype = dtype_in(source_, argument);
  return values_[reference->name] = add_value(facts);
}

void Builder::add_input(const pt2::Argument& input, Facts facts) { graph_.inputs.push_back(add_named(input, facts)); }

graph::Operand Builder::operand_for(const pt2::Argument& argument) {
  if (argument.is_none()) return {};
  if (const auto number = scalar_in(argument)) {
    const graph::ValueId value = add_value({});
    graph_.values[value].constant = wrap_number(*number);
    return {value};
  }
  const auto* reference = argument.as<pt2::Reference>();
  if (reference == nullptr) checkpoint::malformed("its graph has a constant where a tensor or a number belongs");
  const auto found = values_.find(reference->name);
  if (found == values_.end()) checkpoint::malformed("its graph uses \"", reference->name, "\" before it is made");
  return {found->second};
}

std::vector<graph::ValueId> Builder::add_results(const pt2::Node& node, bool are_activations) {
  std::vector<graph::ValueId> results;
  for (const pt2::Argument& output : node.outputs) {
    for (const pt2::Argument& item : output.items())
      results.push_back(add_named(item, {.is_activation = are_activations}));
  }
  return results;
}

void Builder::call(graph::Routine routine, const std::vector<graph::Operand>& arguments,
                   std::vector<graph::ValueId> results, std::int32_t body) {
  graph::Node node{.routine = std::make_shared<const graph::Routine>(std::move(routine)),
                   .results = std::move(results),
                   .body = body};
  for (const graph::Operand& operand : arguments)
    node.arguments.push_back({graph::Argument::Kind::kTensor, {}, {operand}});
  add_node(std::move(node));
}

}  // namespace heddle::exported
