#include "state/exported/program_json.h"

#include <ATen/core/jit_type.h>
#include <heddle/error.h>
#include <torch/version.h>

#include <cmath>

#include "base/bounded_json.h"
#include "checkpoint/local_shard.h"
#include "compat/storage.h"
#include "state/exported/constants.h"
#include "state/exported/operators.h"

namespace heddle::exported {
namespace {

/// With one entry, the braces of `Json` could mean a list.
Json one(const std::string& key, Json value) { return Json::object({{key, std::move(value)}}); }

[[noreturn]] void throw_unwritable(const std::string& what) {
  throw UsageError(concat("[export_model] The model uses ", what, ", which a .pt2 file cannot hold."));
}

std::int64_t number_of_dtype(c10::ScalarType type) {
  const checkpoint::Dtype* dtype = checkpoint::dtype_of(type);
  for (const auto& [name, number] : pt2::kDtypeNumbers) {
    if (dtype != nullptr && dtype->name == name) return number;
  }
  throw_unwritable(concat("the dtype ", type));
}

Json cpu_json() { return {{"type", "cpu"}, {"index", nullptr}}; }

Json real_json(double real) {
  return std::isnan(real) ? Json("NaN") : !std::isinf(real) ? Json(real) : Json(real > 0 ? "Infinity" : "-Infinity");
}

Json meta_json(const graph::Layout& layout, bool requires_grad) {
  const auto sizes_json = [](c10::IntArrayRef sizes) {
    Json list = Json::array();
    for (const std::int64_t size : sizes) list.push_back(one("as_int", size));
    return list;
  };
  return {{"dtype", number_of_dtype(layout.dtype)}, {"sizes", sizes_json(layout.sizes)},
          {"strides", sizes_json(layout.strides)},  {"storage_offset", one("as_int", 0)},
          {"requires_grad", requires_grad},         {"device", cpu_json()},
          {"layout", pt2::kStridedLayout}};
}

Json plain_json(const c10::IValue& value) {
  if (value.isBool()) return one("as_bool", value.toBool());
  if (value.isInt()) return one("as_int", value.toInt());
  if (value.isDouble()) return one("as_float", real_json(value.toDouble()));
  if (value.isString()) return one("as_string", value.toStringRef());
  if (value.isComplexDouble()) {
    const c10::complex<double> number = value.toComplexDouble();
    return one("as_complex", {{"real", real_json(number.real())}, {"imag", real_json(number.imag())}});
  }
  // Python draws from its own generator.
  if (value.isNone() || value.isGenerator() || value.isTensor()) return one("as_none", true);
  throw_unwritable(concat("an argument of the kind ", value.tagKind()));
}

Json list_json(c10::ArrayRef<c10::IValue> items, c10::TypeKind element) {
  const bool has_reals = element == c10::TypeKind::FloatType || std::ranges::any_of(items, &c10::IValue::isDouble);
  Json list = Json::array();
  for (const c10::IValue& item : items) list.push_back(plain_json(item).front());
  return one(has_reals                              ? "as_floats"
             : element == c10::TypeKind::BoolType   ? "as_bools"
             : element == c10::TypeKind::StringType ? "as_strings"
                                                    : "as_ints",
             list);
}

Json constant_json(const c10::IValue& value, const c10::TypePtr& type) {
  using enum c10::TypeKind;
  if (value.isNone()) return plain_json(value);
  if (value.isDevice()) return one("as_device", cpu_json());
  if (value.isList()) return list_json(value.toListRef(), type->containedType(0)->kind());
  if (type->kind() == ScalarTypeType) return one("as_scalar_type", number_of_dtype(value.toScalarType()));
  if (type->kind() == LayoutType) return one("as_layout", pt2::kStridedLayout);
  if (type->kind() != MemoryFormatType) return plain_json(value);
  const c10::MemoryFormat format = value.toMemoryFormat();
  return one("as_memory_format", format == c10::MemoryFormat::Contiguous     ? pt2::MemoryFormat::kContiguous
                                 : format == c10::MemoryFormat::ChannelsLast ? pt2::MemoryFormat::kChannelsLast
                                 : format == c10::MemoryFormat::Preserve     ? pt2::MemoryFormat::kPreserve
                                                                             : pt2::MemoryFormat::kChannelsLast3d);
}

Json spec_json(const pt2::TreeSpec& spec) {
  using enum pt2::TreeSpec::Kind;
  Json children = Json::array();
  for (const pt2::TreeSpec& child : spec.children) children.push_back(spec_json(child));
  if (spec.kind == kLeaf) return {{"type", nullptr}, {"context", nullptr}, {"children_spec", children}};
  return {{"type", spec.kind == kTuple  ? "builtins.tuple"
                   : spec.kind == kList ? "builtins.list"
                                        : "builtins.dict"},
          {"context", spec.kind == kDict ? Json(spec.keys).dump() : "null"},
          {"children_spec", children}};
}

std::string spec_text(const pt2::TreeSpec& spec) { return Json::array({1, spec_json(spec)}).dump(); }

class ProgramWriter {
 public:
  explicit ProgramWriter(const graph::Graph& graph) : graph_(graph), names_(graph.values.size()) {}

  /// Python wants the parameters first, then the buffers, the constants and the arguments.
  void add_weights(std::span<const WrittenWeight> weights, ProgramJson& texts) {
    using enum pt2::Input::Role;
    Json stored = Json::object();
    Json constants = Json::object();
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const auto& [role, names, requires_grad] = weights[i];
      const graph::ValueId value = graph_.inputs[graph_.arguments + i];
      const graph::Layout& layout = *graph_.values[value].layout;
      const Json meta = meta_json(graph::Layout::contiguous(layout.dtype, layout.sizes), requires_grad);
      const std::string file = concat(role == kConstant ? "tensor_" : "weight_", i);
      texts.records.push_back((role == kConstant ? pt2::kConstantsFolder : pt2::kWeightsFolder) + file);
      for (const std::string& name : names) {
        (role == kConstant ? constants : stored)[name] = {
            {"path_name", file}, {"is_param", role == kParameter}, {"use_pickle", false}, {"tensor_meta", meta}};
        const std::string placeholder = concat(role == kParameter ? "p_"
                                               : role == kBuffer  ? "b_"
                                                                  : "c_",
                                               inputs_.size());
        const Json tensor = declare(value, placeholder, meta);
        inputs_.push_back(one("as_tensor", tensor));
        input_specs_.push_back(role == kParameter ? one("parameter", {{"arg", tensor}, {"parameter_name", name}})
                               : role == kBuffer
                                   ? one("buffer", {{"arg", tensor}, {"buffer_name", name}, {"persistent", true}})
                                   : one("tensor_constant", {{"arg", tensor}, {"tensor_constant_name", name}}));
      }
    }
    texts.weights = one("config", stored).dump();
    texts.constants = one("config", constants).dump();
  }

  void add_arguments(std::span<const Tree* const> leaves) {
    std::size_t tensors = 0;
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      const std::string name = concat("input_", i);
      const bool is_tensor = leaves[i]->tensor.defined();
      const Json input =
          is_tensor ? one("as_tensor", declare(graph_.inputs[tensors++], name)) : plain_json(leaves[i]->plain);
      inputs_.push_back(input);
      input_specs_.push_back(is_tensor ? one("user_input", one("arg", input))
                                       : one("constant_input", {{"name", name}, {"value", input}}));
    }
  }

  Json graph_module(std::span<const Tree* const> results, const Json& signature) {
    Json nodes = Json::array();
    for (const graph::Node& node : graph_.nodes) nodes.push_back(node_json(node, concat("node_", nodes.size())));
    Json outputs = Json::array();
    Json output_specs = Json::array();
    auto next = graph_.outputs.begin();
    for (const Tree* leaf : results) {
      outputs.push_back(leaf->tensor.defined() ? operand_json(*next++) : plain_json(leaf->plain));
      output_specs.push_back(one("user_output", one("arg", outputs.back())));
    }
    const Json graph = {{"inputs", inputs_},
                        {"outputs", outputs},
                        {"nodes", std::move(nodes)},
                        {"tensor_values", std::move(metas_)},
                        {"sym_int_values", Json::object()},
                        {"sym_bool_values", Json::object()}};
    return {{"graph", graph},
            {"signature", {{"input_specs", input_specs_}, {"output_specs", output_specs}}},
            {"module_call_graph", Json::array({{{"fqn", ""}, {"signature", signature}}})}};
  }

 private:
  Json declare(graph::ValueId value, const std::string& name, const Json& meta = {}) {
    if (names_[value].empty()) names_[value] = name;
    metas_[name] = meta.is_null() ? meta_json(*graph_.values[value].layout, false) : meta;
    return one("name", name);
  }

  [[nodiscard]] Json operand_json(const graph::Operand& operand) const {
    if (operand.value == graph::kNoValue) return plain_json({});
    const at::Tensor& number = graph_.values[operand.value].constant;
    return number.defined() ? plain_json(unwrap_number(number)) : one("as_tensor", one("name", names_[operand.value]));
  }

  [[nodiscard]] Json argument_json(const graph::Argument& argument, const c10::Argument& formal) const {
    using enum graph::Argument::Kind;
    if (argument.kind == kConstant) return constant_json(argument.constant, plain_type_of(formal.real_type()));
    if (argument.kind == kTensor) return operand_json(argument.operands[0]);
    Json list = Json::array();
    for (const graph::Operand& operand : argument.operands) {
      const Json item = operand_json(operand);
      if (argument.kind == kTensors && !item.contains("as_tensor")) throw_unwritable("a list with an undefined tensor");
      list.push_back(argument.kind == kTensors ? item.front() : item);
    }
    return one(argument.kind == kTensors ? "as_tensors" : "as_optional_tensors", list);
  }

  Json node_json(const graph::Node& node, const std::string& name) {
    constexpr int kPositional = 1;
    constexpr int kKeyword = 2;
    const c10::FunctionSchema& schema = node.op->schema();
    Json inputs = Json::array();
    for (std::size_t i = 0; i < node.arguments.size(); ++i) {
      const c10::Argument& formal = schema.arguments()[i];
      const Json argument = argument_json(node.arguments[i], formal);
      if (formal.kwarg_only() && argument.contains("as_none") && formal.default_value() == c10::IValue()) continue;
      inputs.push_back(
          {{"name", formal.name()}, {"arg", argument}, {"kind", formal.kwarg_only() ? kKeyword : kPositional}});
    }
    const auto is_list = [](const c10::Argument& result) { return result.type()->kind() == c10::TypeKind::ListType; };
    const bool returns_list = std::ranges::any_of(schema.returns(), is_list);
    if (returns_list && schema.returns().size() > 1) throw_unwritable("the operator " + schema.name());
    Json outputs = Json::array();
    for (const graph::ValueId result : node.results) {
      const std::string own = node.results.size() == 1 && !returns_list ? name : concat(name, "_", outputs.size());
      outputs.push_back(result == graph::kNoValue ? plain_json({})
                        : returns_list            ? declare(result, own)
                                                  : one("as_tensor", declare(result, own)));
    }
    return {{"target", target_of(schema)},
            {"name", name},
            {"inputs", inputs},
            {"outputs", returns_list ? Json::array({one("as_tensors", outputs)}) : outputs},
            {"metadata", Json::object()}};
  }

  const graph::Graph& graph_;
  std::vector<std::string> names_;
  Json inputs_ = Json::array();
  Json input_specs_ = Json::array();
  Json metas_ = Json::object();
};

}  // namespace

ProgramJson program_json(const graph::Graph& graph, std::span<const WrittenWeight> weights, const Tree& arguments,
                         const Tree& result) try {
  using enum pt2::TreeSpec::Kind;
  std::vector<const Tree*> inputs;
  std::vector<const Tree*> outputs;
  Json names = Json::array();
  while (names.size() < arguments.children.size()) names.push_back(concat("arg", names.size()));
  const Json signature = {{"inputs", Json::array()},
                          {"outputs", Json::array()},
                          {"in_spec", spec_text({kTuple, {}, {flattened(arguments, inputs), {kDict}}})},
                          {"out_spec", spec_text(flattened(result, outputs))},
                          {"forward_arg_names", names}};
  ProgramJson texts;
  ProgramWriter writer(graph);
  writer.add_weights(weights, texts);
  writer.add_arguments(inputs);
  constexpr int kAtenOpset = 10;
  texts.program = Json{
      {"graph_module", writer.graph_module(outputs, signature)},
      {"opset_version", one("aten", kAtenOpset)},
      {"range_constraints", Json::object()},
      {"schema_version", {{"major", pt2::kSchemaMajor}, {"minor", pt2::kWrittenSchemaMinor}}},
      {"verifiers", Json::array({"TRAINING"})},
      {"torch_version",
       TORCH_VERSION}}.dump();
  return texts;
} catch (const Json::type_error&) {
  throw_unwritable("a name or a string that is not UTF-8");
}

}  // namespace heddle::exported
