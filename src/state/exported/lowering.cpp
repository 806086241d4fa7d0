#include "state/exported/lowering.h"

#include <heddle/error.h>

#include <algorithm>
#include <span>
#include <unordered_set>

#include "base/class_name.h"
#include "checkpoint/local_shard.h"
#include "state/exported/constants.h"
#include "state/exported/operator_call.h"
#include "state/exported/routines.h"

namespace heddle::exported {
namespace {

using checkpoint::malformed;
using Nodes = std::span<const pt2::Node>;
using Operands = std::vector<graph::Operand>;

template <class Visit>
void for_each_use(const pt2::Node& node, const Visit& visit) {
  for (const auto& [name, argument] : node.inputs) pt2::for_each_reference(argument, visit);
}

/// Lowers the nodes of one graph, or of a part of one.
class Lowering {
 public:
  Lowering(const pt2::Graph& source, const Context& context) : context_(context), builder_(source) {}

  Builder& builder() { return builder_; }

  void add_nodes(Nodes nodes) {
    while (!nodes.empty()) {
      const auto call = context_.in_recomputed_call ? std::nullopt : recomputed_call_of(nodes[0]);
      const auto is_elsewhere = [&](const pt2::Node& node) { return node.call && recomputed_call_of(node) != call; };
      const std::size_t count = call ? std::ranges::find_if(nodes, is_elsewhere) - nodes.begin() : 1;
      call ? add_recomputed(nodes.first(count)) : add_node(nodes[0]);
      nodes = nodes.subspan(count);
    }
  }

 private:
  struct LoweredRegion {
    Region runner;
    std::vector<Facts> outputs;
  };

  [[nodiscard]] std::optional<std::size_t> recomputed_call_of(const pt2::Node& node) const {
    return node.call ? context_.resolved.recomputed_call[*node.call] : std::nullopt;
  }

  void add_node(const pt2::Node& node) {
    if (node.call) context_.module = context_.resolved.module_of_call[*node.call];
    const Operators& operators = context_.resolved.operators;
    if (const auto op = operators.find(node.target); op != operators.end())
      return add_operator_call(node, op->second, context_, builder_);
    if (node.target == kGradRegion) return add_grad_region(node);
    if (node.target == kAutocastRegion) return add_autocast_region(node);
    if (node.target == kCond) return add_cond(node);

    const pt2::Function& function = *pt2::function_named(node.target);
    const Operands numbers = operands_from(node, 0);
    std::vector<graph::ValueId> results = builder_.add_results(node, /*are_activations=*/false);
    if (!function.takes(numbers.size()) || results.size() != 1) throw_misfit(node);
    builder_.call(arithmetic(function), numbers, std::move(results));
  }

  [[noreturn]] static void throw_misfit(const pt2::Node& node) { malformed("it calls ", node.target, " wrongly"); }

  template <class T>
  static const T& input_of(const pt2::Node& node, std::size_t position) {
    const T* input = position < node.inputs.size() ? node.inputs[position].second.as<T>() : nullptr;
    if (input == nullptr) throw_misfit(node);
    return *input;
  }

  /// With lists spread out.
  Operands operands_from(const pt2::Node& node, std::size_t first) {
    Operands operands;
    for (std::size_t position = first; position < node.inputs.size(); ++position) {
      for (const pt2::Argument& item : node.inputs[position].second.items())
        operands.push_back(builder_.operand_for(item));
    }
    return operands;
  }

  /// Lowers `nodes` of `graph` as a graph of their own, whose `inputs` are given the `operands`.
  LoweredRegion lower_region(const pt2::Graph& graph, std::span<const pt2::Argument> inputs, Nodes nodes,
                             std::span<const pt2::Argument> outputs, const Operands& operands, const Context& context) {
    Lowering inner(graph, context);
    for (std::size_t i = 0; i < inputs.size(); ++i) inner.builder_.add_input(inputs[i], builder_.facts_of(operands[i]));
    inner.add_nodes(nodes);
    LoweredRegion region;
    for (const pt2::Argument& output : outputs) {
      const graph::Operand operand = inner.builder_.operand_for(output);
      inner.builder_.add_output(operand);
      region.outputs.push_back(inner.builder_.facts_of(operand));
    }
    region.runner = std::make_shared<const graph::Runner>(std::move(inner.builder_).finish());
    return region;
  }

  LoweredRegion lower_subgraph(const pt2::Node& node, std::size_t position, const Operands& operands,
                               const Context& context) {
    const pt2::Graph& graph = *input_of<std::shared_ptr<const pt2::Graph>>(node, position);
    if (graph.inputs.size() != operands.size()) throw_misfit(node);
    return lower_region(graph, graph.inputs, graph.nodes, graph.outputs, operands, context);
  }

  std::vector<graph::ValueId> results_of(const pt2::Node& node, std::initializer_list<const LoweredRegion*> regions) {
    const auto has_activation = [](const LoweredRegion* region) {
      return std::ranges::any_of(region->outputs, &Facts::is_activation);
    };
    std::vector<graph::ValueId> results = builder_.add_results(node, std::ranges::any_of(regions, has_activation));
    for (const LoweredRegion* region : regions) {
      // A region that returns nothing has one output, None.
      if (region->outputs.empty() && node.outputs.size() == 1 && node.outputs[0].is_none()) results.clear();
      if (region->outputs.size() < results.size()) throw_misfit(node);
    }
    return results;
  }

  void add_grad_region(const pt2::Node& node) {
    const bool on = pt2::is_true(input_of<pt2::Number>(node, 0));
    const Operands operands = operands_from(node, 2);
    const LoweredRegion region = lower_subgraph(node, 1, operands, context_);
    builder_.call(with_grad_mode(on, region.runner), operands, results_of(node, {&region}));
  }

  /// Its inputs are the device's type, the dtype, whether it is on, whether it caches, the graph and the operands.
  void add_autocast_region(const pt2::Node& node) {
    const pt2::Program& program = context_.resolved.program;
    const auto& type = input_of<std::string>(node, 0);
    const bool on = pt2::is_true(input_of<pt2::Number>(node, 2));
    const auto* dtype = node.inputs[1].second.as<const checkpoint::Dtype*>();
    const Operands operands = operands_from(node, 5);
    // A region for another device than the export's did nothing there. Only one that turns autocast off is meant for
    // all.
    const bool applies = type == program.device || !on;
    Context inner = context_;
    inner.in_autocast_region = inner.in_autocast_region || (applies && on);
    const LoweredRegion region = lower_subgraph(node, 4, operands, inner);
    const auto to = dtype != nullptr && on ? std::optional(checkpoint::scalar_type_of(**dtype)) : std::nullopt;
    builder_.call(applies ? with_autocast(context_.setting.device.type(), on, to, region.runner) : plain(region.runner),
                  operands, results_of(node, {&region}));
  }

  void add_cond(const pt2::Node& node) {
    Operands operands = operands_from(node, 3);
    const LoweredRegion if_true = lower_subgraph(node, 1, operands, context_);
    const LoweredRegion if_false = lower_subgraph(node, 2, operands, context_);
    operands.insert(operands.begin(), builder_.operand_for(node.inputs[0].second));
    builder_.call(branch(if_true.runner, if_false.runner), operands, results_of(node, {&if_true, &if_false}));
  }

  void add_recomputed(Nodes nodes) {
    const pt2::Graph& graph = builder_.source();
    if (last_uses_.empty()) {
      const pt2::Node* user = nullptr;
      const auto note = [&](const pt2::Reference& used) { last_uses_[used.name] = user; };
      for (user = graph.nodes.data(); user != std::to_address(graph.nodes.end()); ++user) for_each_use(*user, note);
      for (const pt2::Argument& output : graph.outputs) pt2::for_each_reference(output, note);
    }
    std::unordered_set<std::string_view> seen;
    std::vector<pt2::Argument> inputs;
    std::vector<const pt2::Reference*> lasting;
    for (const pt2::Node& node : nodes) {
      for_each_use(node, [&](const pt2::Reference& used) {
        if (seen.insert(used.name).second) inputs.push_back({used});
      });
      for (const pt2::Argument& output : node.outputs) {
        pt2::for_each_reference(output, [&](const pt2::Reference& made) {
          seen.insert(made.name);
          const auto last = last_uses_.find(made.name);
          if (last != last_uses_.end() && last->second > &nodes.back()) lasting.push_back(&made);
        });
      }
    }
    Operands operands;
    std::vector<Replayed> replayed;
    for (const pt2::Argument& input : inputs) {
      const Facts& facts = builder_.facts_of(operands.emplace_back(builder_.operand_for(input)));
      replayed.push_back(facts.weight || !facts.is_tensor               ? Replayed::kAsItIs
                         : context_.resolved.writes.reach(graph, input) ? Replayed::kFromCopy
                                                                        : Replayed::kFromSaved);
    }
    std::vector<pt2::Argument> outputs;
    outputs.reserve(lasting.size());
    for (const pt2::Reference* made : lasting) outputs.push_back({*made});
    Context inner = context_;
    inner.in_recomputed_call = true;
    const LoweredRegion region = lower_region(graph, inputs, nodes, outputs, operands, inner);
    std::vector<graph::ValueId> results;
    for (std::size_t i = 0; i < lasting.size(); ++i)
      builder_.bind(*lasting[i], results.emplace_back(builder_.add_value(region.outputs[i])));
    builder_.call(recomputed(region.runner, std::move(replayed)), operands, std::move(results));
  }

  Context context_;
  Builder builder_;
  /// By a value's name. Past the last node for an output of the graph.
  std::unordered_map<std::string_view, const pt2::Node*> last_uses_;
};

void require_known_classes(const pt2::Program& program, const std::vector<std::string>& wanted) {
  std::set<std::string> classes;
  for (const pt2::ModuleCall& call : program.calls) classes.insert(call.class_name);
  for (const std::string& name : wanted) {
    if (std::ranges::any_of(classes, [&](const std::string& own) { return is_class_named(own, name); })) continue;
    throw UsageError(concat("[ExportedModule] recompute names \"", name, "\", but the model calls no such module. Its ",
                            "classes are: ", classes.empty() ? "none that the file names" : join(classes), "."));
  }
}

}  // namespace

Resolved::Resolved(pt2::Program source, const std::vector<std::string>& recomputed_classes)
    : program(std::move(source)), operators(look_up_operators(program)), writes(program, operators), modules(program) {
  require_known_classes(program, recomputed_classes);
  for (const pt2::ModuleCall& call : program.calls) {
    const auto names_it = [&](const std::string& name) { return is_class_named(call.class_name, name); };
    auto outermost = call.caller ? recomputed_call[*call.caller] : std::nullopt;
    if (!outermost && std::ranges::any_of(recomputed_classes, names_it)) outermost = recomputed_call.size();
    recomputed_call.push_back(outermost);
    module_of_call.push_back(modules.module_at(call.path));
  }
}

Lowered lower(const Resolved& resolved, const Setting& setting) {
  using enum pt2::Input::Role;
  const pt2::Program& program = resolved.program;
  ModeFindings modes;
  const Context context{resolved, setting, modes};
  Lowering lowering(program.graph, context);
  Builder& builder = lowering.builder();
  for (std::size_t i = 0; i < program.inputs.size(); ++i) {
    const pt2::Input::Role role = program.inputs[i].role;
    const auto dtype = dtype_in(program.graph, program.graph.inputs[i]);
    const bool is_real = dtype && (c10::isFloatingType(*dtype) || c10::isComplexType(*dtype));
    builder.add_input(program.graph.inputs[i], {.weight = role == kArgument ? std::nullopt : std::optional(i),
                                                .is_activation = role == kParameter || (role == kArgument && is_real)});
  }
  lowering.add_nodes(program.graph.nodes);
  const auto note_write = [&](std::size_t input) {
    if (is_in_evaluation(input, context) && !skips_write(input, context))
      modes.left_on.insert("writes to " + program.inputs[input].name);
  };
  for (std::size_t i = 0; i < program.inputs.size(); ++i) {
    if (resolved.writes.reach(program.graph, program.graph.inputs[i])) note_write(i);
  }

  std::vector<std::size_t> updated;
  for (const bool updates : {false, true}) {
    for (std::size_t i = 0; i < program.updates.size(); ++i) {
      const std::optional<std::size_t>& input = program.updates[i];
      if (input.has_value() != updates || (input && skips_write(*input, context))) continue;
      if (input) updated.push_back(*input);
      const pt2::Argument& output = program.graph.outputs[i];
      builder.add_output(output.as<std::string>() ? graph::Operand() : builder.operand_for(output));
    }
  }
  std::ranges::for_each(updated, note_write);
  return {graph::Runner(std::move(builder).finish()), std::move(updated), std::move(modes)};
}

}  // namespace heddle::exported
