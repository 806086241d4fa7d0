#include "checkpoint/format/pt2/graph_json.h"

#include <algorithm>
#include <limits>

#include "checkpoint/format/json_fields.h"

namespace heddle::checkpoint::pt2 {
namespace {

constexpr std::size_t kMostGraphValues = std::size_t{1} << 23;

std::int64_t integer_in(const Json& json) {
  if (!json.is_number_integer()) malformed("its JSON has a value of type ", json.type_name(), " for a whole number");
  return json.get<std::int64_t>();
}

double real_in(const Json& json) {
  if (json == "Infinity") return std::numeric_limits<double>::infinity();
  if (json == "-Infinity") return -std::numeric_limits<double>::infinity();
  return json == "NaN" ? std::numeric_limits<double>::quiet_NaN() : json.get<double>();
}

Size size_in(const Json& json) {
  const auto& [kind, value] = choice_in(json);
  return kind == "as_int" ? Size(integer_in(value)) : Size(value.at("expr_str").get<std::string>());
}

/// Takes the text up to the first `separator` that is outside brackets.
std::string_view take_field(std::string_view& text, char separator) {
  std::size_t end = 0;
  for (int depth = 0; end < text.size() && (depth > 0 || text[end] != separator); ++end) {
    if (text[end] == '(' || text[end] == '[') ++depth;
    if (text[end] == ')' || text[end] == ']') --depth;
  }
  const std::string_view field = text.substr(0, end);
  text.remove_prefix(std::min(end + 1, text.size()));
  return field;
}

}  // namespace

const Json::object_t::value_type& choice_in(const Json& json) {
  if (object_of(json).size() != 1) malformed("its JSON has an object of ", json.size(), " entries where one belongs");
  return *object_of(json).begin();
}

std::string name_in(const Json& json) {
  auto name = json.get<std::string>();
  if (name.size() > kMostNameBytes) malformed("a name has ", name.size(), " bytes, and the limit is ", kMostNameBytes);
  return name;
}

const Dtype& dtype_numbered(std::int64_t number) {
  for (const auto& [name, own_number] : kDtypeNumbers) {
    if (own_number == number) return dtype_named(name);
  }
  throw CheckpointError(concat("it uses dtype number ", number, ", which Heddle lacks"));
}

void GraphReader::count_value() {
  if (++values_ > kMostGraphValues) malformed("its graph has more than ", kMostGraphValues, " arguments and sizes");
}

Argument GraphReader::read_argument(const Json& json) {
  const auto& [kind, value] = choice_in(json);
  return read_item(kind, value);
}

Argument GraphReader::read_item(std::string_view kind, const Json& json) {
  count_value();
  if (kind == "as_none") return {};
  if (kind == "as_tensor") return {Reference{name_in(json.at("name")), true}};
  if (kind == "as_name") return {Reference{name_in(json), false}};
  if (kind == "as_int") return {Number(integer_in(json))};
  if (kind == "as_float") return {Number(real_in(json))};
  if (kind == "as_bool") return {Number(json.get<bool>())};
  if (kind == "as_complex") return {std::complex(real_in(json.at("real")), real_in(json.at("imag")))};
  if (kind == "as_string") return {json.get<std::string>()};
  if (kind == "as_scalar_type") return {&dtype_numbered(integer_in(json))};
  if (kind == "as_device") return {Device{name_in(json.at("type"))}};
  if (kind == "as_sym_int" || kind == "as_sym_float" || kind == "as_sym_bool" || kind == "as_optional_tensor")
    return read_argument(json);
  if (kind == "as_layout") {
    if (json != kStridedLayout) throw CheckpointError("it uses sparse tensors, which Heddle cannot import");
    return {StridedLayout()};
  }
  if (kind == "as_memory_format" && json >= 1 && json <= 4) return {static_cast<MemoryFormat>(integer_in(json))};
  if (kind == "as_graph") {
    auto graph = std::make_shared<Graph>();
    read_graph(json.at("graph"), *graph);
    return {std::move(graph)};
  }
  if (!kind.ends_with('s') || !json.is_array())
    throw CheckpointError(concat("it has an argument of the kind ", kind.substr(0, 40), ", which Heddle cannot pass"));
  Argument::List list;
  list.reserve(json.size());
  for (const Json& item : json) list.push_back(read_item(kind.substr(0, kind.size() - 1), item));
  return {std::move(list)};
}

/// The stack lists the calls from the outermost on, each as "key,path,class". A module's second call has another key.
std::optional<std::size_t> GraphReader::read_call(std::string_view stack) {
  if (stack.starts_with("_empty_nn_module_stack")) return {};
  std::optional<std::size_t> call;
  for (std::size_t depth = 0; !stack.empty() && depth < kMostNameBytes; ++depth) {
    std::string_view entry = take_field(stack, ';');
    const auto [found, is_new] = calls_.try_emplace({call, std::string(entry)}, program_.calls.size());
    if (is_new) {
      count_value();
      take_field(entry, ',');
      const std::string_view path = take_field(entry, ',');
      program_.calls.push_back({call, std::string(path), std::string(entry.substr(entry.rfind('.') + 1))});
    }
    call = found->second;
  }
  return call;
}

Node GraphReader::read_node(const Json& json) {
  if (++nodes_ > kMostNodes) malformed("its graph has more than ", kMostNodes, " nodes");
  Node node{.target = name_in(json.at("target")), .inputs = {}, .outputs = {}};
  try {
    for (const Json& input : array_of(json.at("inputs")))
      node.inputs.emplace_back(name_in(input.at("name")), read_argument(input.at("arg")));
  } catch (const Damaged&) {
    throw;
  } catch (const CheckpointError& error) {
    throw CheckpointError(concat(error.what(), " (in ", node.target, ")"));
  }
  for (const Json& output : array_of(json.at("outputs"))) node.outputs.push_back(read_argument(output));
  node.call = read_call(json.at("metadata").value("nn_module_stack", ""));
  // Decomposing turns `detach` into an alias, which would let gradients through.
  if (node.target == "torch.ops.aten.alias.default" && json.at("metadata").value("torch_fn", "").starts_with("detach"))
    node.target = "torch.ops.aten.detach.default";
  return node;
}

ValueForm GraphReader::read_tensor_form(const Json& json) {
  count_value();
  ValueForm form{&dtype_numbered(integer_in(json.at("dtype"))), {}};
  for (const Json& size : array_of(json.at("sizes"))) {
    count_value();
    form.sizes.push_back(size_in(size));
  }
  if (const Json& type = json.at("device").at("type"); type != "cpu") program_.device = name_in(type);
  return form;
}

void GraphReader::read_graph(const Json& json, Graph& graph) {
  for (const Json& input : array_of(json.at("inputs"))) graph.inputs.push_back(read_argument(input));
  for (const Json& node : array_of(json.at("nodes"))) graph.nodes.push_back(read_node(node));
  for (const Json& output : array_of(json.at("outputs"))) graph.outputs.push_back(read_argument(output));
  for (const auto& [name, form] : object_of(json.at("tensor_values"))) graph.forms[name] = read_tensor_form(form);
  for (const auto& [name, size] : object_of(json.at("sym_int_values"))) graph.forms[name] = {nullptr, {size_in(size)}};
}

}  // namespace heddle::checkpoint::pt2
