#include "graph/tracer.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "base/describe.h"
#include "base/text.h"
#include "compat/operators.h"
#include "compat/released_storage.h"
#include "graph/passes/dead_nodes.h"

namespace heddle::graph {
namespace {

Argument given_as_tensor(ValueId value) { return {Argument::Kind::kTensor, {}, {{value}}}; }

template <class Visit>
void for_each_tensor_in(std::span<const c10::IValue> values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!is_wrapped_number(tensor)) visit(tensor);
    });
  }
}

/// Each of autocast's policies comes to casting the operands to the dtype of the result.
std::optional<c10::ScalarType> dtype_of_autocast(const c10::OperatorHandle& op, std::span<const c10::IValue> results) {
  if (results.empty() || !results[0].isTensor() || !results[0].toTensor().defined()) return {};
  const at::Tensor& result = results[0].toTensor();
  const bool casts = result.is_floating_point() && is_autocast_on(result.device()) && is_autocast(op, result.device());
  return casts ? std::optional(result.scalar_type()) : std::nullopt;
}

}  // namespace

Tracer::Tracer(Traced& traced, std::span<const at::Tensor> arguments, std::span<const at::Tensor> weights)
    : traced_(traced), graph_(traced.graph) {
  graph_.arguments = arguments.size();
  for (const auto tensors : {arguments, weights}) {
    for (const at::Tensor& tensor : tensors) {
      graph_.inputs.push_back(add_value(tensor));
      memory_of(tensor).varies = true;
    }
  }
}

void Tracer::object(const std::string& cause) {
  if (!traced_.obstacle) traced_.obstacle = cause;
}

Tracer::Memory& Tracer::memory_of(const at::Tensor& tensor) {
  return memory_.try_emplace(storage_of(tensor), Memory{WeakStorage(tensor.storage())}).first->second;
}

ValueId Tracer::add_value(const at::Tensor& tensor) {
  const auto value = static_cast<ValueId>(graph_.values.size());
  graph_.values.push_back({.layout = Layout::of(tensor, 0), .device = tensor.device()});
  known_.insert_or_assign(identity_of(tensor), Known{WeakTensor(tensor), storage_of(tensor), value});
  memory_of(tensor).values.push_back(value);
  return value;
}

ValueId Tracer::add_constant(const at::Tensor& tensor) {
  const at::Tensor& copy = traced_.constants.emplace_back(tensor.detach().resolve_conj().resolve_neg().clone());
  graph_.values.push_back({.layout = Layout::of(copy, 0), .device = copy.device()});
  return graph_.inputs.emplace_back(static_cast<ValueId>(graph_.values.size() - 1));
}

ValueId Tracer::insert(const char* name, const char* overload, std::vector<Argument> arguments,
                       std::optional<Layout> result) {
  Node node{.op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload), .arguments = std::move(arguments)};
  for (const c10::Argument& formal : std::span(node.op->schema().arguments()).subspan(node.arguments.size()))
    node.arguments.push_back({Argument::Kind::kConstant, formal.default_value().value()});
  if (result) {
    node.results.push_back(static_cast<ValueId>(graph_.values.size()));
    graph_.values.push_back({std::move(result)});
  }
  graph_.nodes.push_back(std::move(node));
  return static_cast<ValueId>(graph_.values.size() - 1);
}

ValueId Tracer::value_of(const at::Tensor& tensor) {
  if (const auto known = known_.find(identity_of(tensor)); known != known_.end()) {
    if (known->second.storage != storage_of(tensor))
      object(concat("gives a tensor ", describe(tensor), " new data through set_data. Write to it with copy_"));
    if (known->second.was_made_without_grad && tensor.requires_grad() && !tensor.is_leaf())
      traced_.cuts_gradients = true;
    return known->second.value;
  }
  // `.data()` makes a tensor without calling an operator.
  const Layout layout = Layout::of(tensor, 0);
  const Memory& memory = memory_of(tensor);
  const auto twin =
      std::ranges::find(memory.values, layout, [&](ValueId value) { return graph_.values[value].layout.value(); });
  if (twin == memory.values.end() && memory.varies)
    object(concat("uses a view ", describe(tensor), " of a weight that was taken before forward. Take it in forward"));
  const ValueId value =
      twin != memory.values.end() ? insert("aten::detach", "", {given_as_tensor(*twin)}, layout) : add_constant(tensor);
  known_.emplace(identity_of(tensor), Known{WeakTensor(tensor), storage_of(tensor), value});
  return value;
}

Operand Tracer::operand_for(const at::Tensor& tensor, std::optional<c10::ScalarType> cast) {
  if (!tensor.defined()) return {};
  if (is_wrapped_number(tensor)) {
    graph_.values.push_back({Layout::of(tensor, 0), copy_of_wrapped_number(tensor)});
    return {static_cast<ValueId>(graph_.values.size() - 1)};
  }
  ValueId value = value_of(tensor);
  // Regions without gradients, and with autocast, are spelled out in plain operators.
  if (tensor.requires_grad() && !at::GradMode::is_enabled())
    value = insert("aten::detach", "", {given_as_tensor(value)}, graph_.values[value].layout);
  if (cast && tensor.is_floating_point() && tensor.scalar_type() != *cast) {
    value = insert("aten::to", "dtype", {given_as_tensor(value), {Argument::Kind::kConstant, *cast}},
                   Layout::contiguous(*cast, tensor.sizes()));
  }
  return {value};
}

/// `torch::tensor` fills the result of `empty` through a pointer.
void Tracer::keep_raw_values(const at::Tensor& tensor) {
  Memory& memory = memory_of(tensor);
  if (!memory.unfilled.defined()) return;
  const ValueId constant = add_constant(std::exchange(memory.unfilled, {}));
  Node& node = graph_.nodes[memory.maker];
  node.op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::clone", "");
  node.arguments = {given_as_tensor(constant), {}};
}

void Tracer::note_host_read(const c10::IValue& result, bool varies) {
  if (!varies || is_decided_by_layouts(*op_, arguments_)) return;
  if (op_->schema().name() != "aten::equal" || result.toBool()) {
    return object(concat("reads a tensor's value on the host, as .item(), clip_grad_norm_, one_hot and others do (",
                         op_->schema().name(), "), so what it does next would be fixed"));
  }
  // LibTorch's attention picks its path so. The graph fails if the answer is ever another.
  const at::Tensor& first = arguments_[0].toTensor();
  const ValueId differences = insert(
      "aten::ne", "Tensor", {given_as_tensor(value_of(first)), given_as_tensor(value_of(arguments_[1].toTensor()))},
      Layout::contiguous(at::kBool, first.sizes()));
  const ValueId any = insert("aten::any", "", {given_as_tensor(differences)}, Layout::contiguous(at::kBool, {}));
  const c10::IValue message = "Two tensors are equal that differed when the model was exported.";
  insert("aten::_assert_async", "msg", {given_as_tensor(any), {Argument::Kind::kConstant, message}}, {});
}

void Tracer::before(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments) {
  op_.reset();
  if (has_finished_ || traced_.obstacle) return;
  op_ = c10::Dispatcher::singleton().findSchemaOrThrow(schema.name().c_str(), schema.overload_name().c_str());
  arguments_.assign(arguments.begin(), arguments.end());
  for_each_tensor_in(arguments, [&](const at::Tensor& tensor) {
    if (!is_plain(tensor)) return object("uses a tensor that is sparse, nested, quantized or without data");
    value_of(tensor);  // before the operator changes it
  });
}

void Tracer::after(std::span<const c10::IValue> results) {
  if (!op_) return;
  for_each_tensor_in(results, [&](const at::Tensor& result) {
    if (!is_plain(result)) object("makes a tensor that is sparse, nested, quantized or without data");
  });
  if (traced_.obstacle) return;
  const c10::FunctionSchema& schema = op_->schema();
  bool varies = draws_random_numbers(*op_);
  for_each_tensor_in(arguments_, [&](const at::Tensor& tensor) { varies = varies || memory_of(tensor).varies; });
  if (!results.empty() && !results[0].isTensor() && !results[0].isTensorList() && !schema.is_mutable()) {
    if (reads_values_on_the_host(*op_)) note_host_read(results[0], varies);
    return arguments_.clear();
  }
  if (varies && has_shape_from_data(*op_, arguments_))
    object(concat("calls ", schema.name(), ", whose result's shape depends on data"));

  const at::Tensor first = !results.empty() && results[0].isTensor() ? results[0].toTensor() : at::Tensor();
  const auto cast = dtype_of_autocast(*op_, results);
  Node node{.op = op_};
  for (std::size_t i = 0; i < arguments_.size(); ++i) {
    const bool writes = is_written(schema.arguments()[i]);
    for_each_tensor_in({&arguments_[i], 1}, [&](const at::Tensor& tensor) {
      Memory& memory = memory_of(tensor);
      const bool is_viewed = results.size() == 1 && schema.returns()[0].alias_info() != nullptr &&
                             (!first.defined() || storage_of(first) == storage_of(tensor));
      if (!writes && !is_viewed && !takes_only_a_shape(schema)) keep_raw_values(tensor);
      if (!writes || only_makes_views(*op_)) return;
      memory.is_written = true;
      memory.varies = memory.varies || varies;
      memory.unfilled.reset();
    });
    const auto to_operand = [&](const at::Tensor& tensor) { return operand_for(tensor, writes ? std::nullopt : cast); };
    node.arguments.push_back(argument_of(arguments_[i], writes, to_operand));
  }
  const bool has_grad = at::GradMode::is_enabled();
  for (const c10::IValue& returned : results) {
    if (!returned.isTensor() && !returned.isList()) node.results.push_back(kNoValue);
    for_each_result(returned, [&](const at::Tensor& result) {
      if (!result.defined()) return node.results.push_back(kNoValue);
      // Without gradients the operator was given a detached alias, which must not take the tensor's place.
      const auto found = known_.find(identity_of(result));
      const auto earlier =
          !has_grad && found != known_.end() && result.requires_grad() ? std::optional(found->second) : std::nullopt;
      node.results.push_back(add_value(result));
      Known& known = known_.at(identity_of(result));
      known = earlier.value_or(Known{known.tensor, known.storage, known.value, !has_grad});
      memory_of(result).varies =
          memory_of(result).varies || (varies && !takes_only_a_shape(schema)) || draws_random_numbers(*op_);
    });
  }
  if (leaves_memory_uninitialised(schema)) {
    memory_of(first).unfilled = first;
    memory_of(first).maker = graph_.nodes.size();
  }
  if (schema.name() == "aten::view" && schema.overload_name().empty())
    views_.emplace_back(graph_.nodes.size(), &memory_of(first));
  graph_.nodes.push_back(std::move(node));
  arguments_.clear();
}

void Tracer::finish(std::span<const at::Tensor> outputs) {
  has_finished_ = true;
  for (const at::Tensor& output : outputs) {
    if (!is_plain(output)) return object("returns a tensor that is sparse, nested, quantized or without data");
    keep_raw_values(output);
    graph_.outputs.push_back({value_of(output)});
  }
  // `contiguous()` calls no operator if the strides are right, and another device's kernel may give others.
  for (const auto& [node, memory] : views_) {
    if (!memory->is_written) graph_.nodes[node].op = reshape_operator();
  }
  remove_dead_nodes(graph_);
}

}  // namespace heddle::graph
