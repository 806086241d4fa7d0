#include "checkpoint/format/pt2/program.h"

#include <algorithm>
#include <exception>

#include "checkpoint/format/json_fields.h"
#include "checkpoint/format/pt2/graph_json.h"

namespace heddle::checkpoint::pt2 {
namespace {

/// Each region within another takes seven levels.
constexpr std::size_t kMostProgramNesting = 128;

/// Dicts, Hugging Face's outputs and dataclasses all list their keys in the context, which is itself JSON.
std::vector<std::string> keys_in(const Json& context) {
  if (!context.is_string() || !context.get<std::string>().starts_with('[')) return {};
  const Json parsed = parse_bounded_json(context.get<std::string>(), {.most_bytes = kMostHeaderBytes});
  std::vector<std::string> keys;
  for (const Json& key : !parsed.empty() && parsed[0].is_array() ? parsed[0] : parsed)
    keys.push_back(key.is_string() ? key.get<std::string>() : key.dump());
  return keys;
}

TreeSpec tree_of_spec(const Json& spec, std::size_t& leaves) {
  if (spec.at("type").is_null()) {
    ++leaves;
    return {};
  }
  TreeSpec tree{spec.at("type") == "builtins.list" ? TreeSpec::Kind::kList : TreeSpec::Kind::kTuple};
  for (const Json& child : array_of(spec.at("children_spec"))) tree.children.push_back(tree_of_spec(child, leaves));
  std::vector<std::string> keys = keys_in(spec.at("context"));
  if (keys.size() == tree.children.size() && (!keys.empty() || spec.at("type") == "builtins.dict")) {
    tree.kind = TreeSpec::Kind::kDict;
    tree.keys = std::move(keys);
  }
  return tree;
}

TreeSpec parse_tree(const Json& text, std::size_t leaves) {
  const JsonRules rules{.most_bytes = kMostHeaderBytes, .most_nesting = kMostProgramNesting};
  std::size_t found = 0;
  TreeSpec tree = tree_of_spec(parse_bounded_json(text.get<std::string>(), rules).at(1), found);
  if (found != leaves) malformed("its signature has ", found, " values where its graph has ", leaves);
  return tree;
}

void read_call_signature(const Json& signature, Program& program) {
  program.result = parse_tree(signature.at("out_spec"), std::ranges::count(program.updates, std::optional<size_t>()));
  TreeSpec both =
      parse_tree(signature.at("in_spec"), std::ranges::count(program.inputs, Input::Role::kArgument, &Input::role));
  if (both.children.size() != 2 || both.children[1].kind != TreeSpec::Kind::kDict ||
      both.children[0].kind == TreeSpec::Kind::kLeaf) {
    malformed("its signature is not a tuple of arguments and a dict of them");
  }
  TreeSpec& arguments = program.arguments = {TreeSpec::Kind::kDict, {}, std::move(both.children[0].children)};
  const Json names = signature.value("forward_arg_names", Json());
  for (std::size_t i = 0; i < arguments.children.size(); ++i)
    arguments.keys.push_back(i < names.size() ? name_in(names.at(i)) : concat("arg", i));
  std::ranges::move(both.children[1].keys, std::back_inserter(arguments.keys));
  std::ranges::move(both.children[1].children, std::back_inserter(arguments.children));
}

Input input_of_spec(const Json& json) {
  using enum Input::Role;
  const auto& [kind, spec] = choice_in(json);
  if (kind == "parameter") return {kParameter, name_in(spec.at("parameter_name"))};
  if (kind == "buffer") return {spec.at("persistent") == true ? kBuffer : kConstant, name_in(spec.at("buffer_name"))};
  if (kind == "tensor_constant") return {kConstant, name_in(spec.at("tensor_constant_name"))};
  if (kind == "user_input" || kind == "constant_input") return {kArgument, {}};
  throw CheckpointError(concat("it has an input of the kind ", kind.substr(0, 40), ", which Heddle cannot pass"));
}

void read_signature(const Json& signature, Program& program) {
  for (const Json& spec : array_of(signature.at("input_specs"))) program.inputs.push_back(input_of_spec(spec));
  const Json::array_t& outputs = array_of(signature.at("output_specs"));
  if (program.inputs.size() != program.graph.inputs.size() || outputs.size() != program.graph.outputs.size())
    malformed("its signature does not fit its graph");

  std::unordered_map<std::string, std::size_t> places;
  for (std::size_t i = 0; i < program.inputs.size(); ++i) {
    const auto* reference = program.graph.inputs[i].as<Reference>();
    const bool is_argument = program.inputs[i].role == Input::Role::kArgument;
    const bool is_tensor = reference != nullptr && reference->is_tensor;
    if (!is_argument && !is_tensor) malformed("its weight \"", program.inputs[i].name, "\" is no tensor");
    if (is_tensor) places.emplace(is_argument ? "/" + reference->name : program.inputs[i].name, i);
  }
  for (const Json& output : outputs) {
    const auto& [kind, spec] = choice_in(output);
    std::optional<std::size_t>& update = program.updates.emplace_back();
    if (kind == "user_output") continue;
    if (!kind.ends_with("_mutation"))
      throw CheckpointError(concat("it has an output of the kind ", kind.substr(0, 40), ". Export forward alone"));
    const std::string name = name_in(spec.at(kind.substr(0, kind.rfind('_')) + "_name"));
    const auto place = places.find(kind == "user_input_mutation" ? "/" + name : name);
    if (place == places.end()) malformed("it updates \"", name, "\", which is none of its inputs");
    update = place->second;
  }
}

/// Where Python has `self.total = ...`, the export ends with a copy into the buffer. That would spoil the old value for
/// backward, so it becomes an update.
void turn_assignments_into_updates(Program& program) {
  Graph& graph = program.graph;
  std::unordered_map<std::string, std::size_t> places;
  for (std::size_t i = 0; i < graph.inputs.size(); ++i) {
    if (program.inputs[i].role != Input::Role::kArgument) places.emplace(graph.inputs[i].as<Reference>()->name, i);
  }
  while (!graph.nodes.empty()) {
    const Node& last = graph.nodes.back();
    if (last.target != "torch.ops.aten.copy_.default" || last.inputs.size() != 2 || last.outputs.size() != 1) return;
    const auto* buffer = last.inputs[0].second.as<Reference>();
    const auto* result = last.outputs[0].as<Reference>();
    if (!buffer || !result || !places.contains(buffer->name) || !result->name.starts_with("copy__default")) return;
    graph.outputs.push_back(last.inputs[1].second);
    program.updates.emplace_back(places.at(buffer->name));
    graph.nodes.pop_back();
  }
}

void read_version(const Json& root, Program& program) {
  const std::int64_t major = count_of(root.at("schema_version").at("major"));
  const std::int64_t minor = count_of(root.at("schema_version").at("minor"));
  const std::string clause = concat("its schema is version ", major, ".", minor, ", of PyTorch ",
                                    root.value("torch_version", "?").substr(0, 40), ", and this Heddle knows ",
                                    kSchemaMajor, ".0 to ", kSchemaMajor, ".", kNewestSchemaMinor);
  if (major != kSchemaMajor) throw CheckpointError(clause);
  if (minor > kNewestSchemaMinor) program.newer_schema = "; " + clause;
}

void read_program(std::string_view json, Program& program) {
  GraphReader reader(program);
  std::exception_ptr failure;  // waits, because the version comes last and would explain it
  const auto take = [&](std::span<const std::string> path, const Json& value) {
    if (path.size() != 4 || path[1] != "graph" || (path[2] != "nodes" && path[2] != "tensor_values")) return false;
    try {
      if (!failure && path[2] == "nodes") program.graph.nodes.push_back(reader.read_node(value));
      if (!failure && path[2] != "nodes") program.graph.forms[path[3]] = reader.read_tensor_form(value);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    return true;
  };
  const Json root =
      parse_bounded_json(json, {.most_bytes = kMostProgramBytes, .most_nesting = kMostProgramNesting}, take);
  read_version(root, program);
  if (failure) std::rethrow_exception(failure);

  const Json& module = root.at("graph_module");
  reader.read_graph(module.at("graph"), program.graph);
  read_signature(module.at("signature"), program);
  turn_assignments_into_updates(program);
  read_call_signature(module.at("module_call_graph").at(0).at("signature"), program);
  for (const Json& entry : array_of(module.at("module_call_graph")))
    program.modules.push_back(name_in(entry.at("fqn")));
  const auto bound_in = [](const Json& bound) {
    return bound.is_number_integer() ? std::optional(bound.get<std::int64_t>()) : std::nullopt;
  };
  for (const auto& [name, range] : object_of(root.at("range_constraints")))
    program.ranges[name] = {bound_in(range.at("min_val")), bound_in(range.at("max_val"))};
  program.is_decomposed = root.value("verifiers", Json()) == Json::array({"ATEN"});
  program.guards = root.value("guards_code", std::vector<std::string>());
}

}  // namespace

Program parse_program(std::string_view json) {
  Program program;
  try {
    reading_json([&] { read_program(json, program); });
  } catch (const CheckpointError& error) {
    if (program.newer_schema.empty()) throw;
    throw CheckpointError(error.what() + program.newer_schema);
  }
  return program;
}

}  // namespace heddle::checkpoint::pt2
