#include "graph/recorder.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "base/describe.h"
#include "base/text.h"
#include "compat/autograd_graph.h"
#include "compat/dispatch.h"
#include "compat/generators.h"
#include "compat/operator_watch.h"
#include "compat/operators.h"
#include "compat/released_storage.h"

namespace heddle::graph {

Recorder::Recorder(Recording& recording, std::span<const at::Tensor> arguments,
                   std::span<const at::Generator> generators)
    : recording_(recording), graph_(recording.graph) {
  const Switch paused(nullptr);
  for (std::size_t index = 0; index < arguments.size(); ++index)
    graph_.inputs.push_back(add_value(arguments[index], Source::kArgument, index));
  graph_.arguments = arguments.size();
  recording_.writes_argument.resize(arguments.size());
  for (const at::Generator& generator : generators) {
    if (streams_.follow(generator)) recording_.undo_log.add(generator);
  }
}

void Recorder::object(const std::string& cause) {
  if (!recording_.obstacle) recording_.obstacle = cause;
}

void Recorder::refuse(const std::string& cause) {
  object(cause);
  recording_.is_whole = false;  // whether or not the program catches this
  throw Refusal("[compile] The recording has ended, because the function " + cause + ".");
}

void Recorder::require_plain(const at::Tensor& tensor) {
  if (!is_plain(tensor)) refuse("uses a tensor that is sparse, nested, quantized or without data");
}

ValueId Recorder::add_value(const at::Tensor& tensor, Source source, std::size_t index) {
  const auto value = static_cast<ValueId>(graph_.values.size());
  graph_.values.push_back({.layout = Layout::of(tensor, origin_of(tensor)), .device = tensor.device()});
  const WeakStorage storage(tensor.storage());
  memory_.emplace(storage_of(tensor), Memory{storage, source, value, index, origin_of(tensor)});
  if (source != Source::kCapture) recording_.made.push_back({value, storage, origin_of(tensor)});
  return value;
}

ValueId Recorder::add_result(const at::Tensor& tensor, Source source) {
  if (!tensor.defined()) return kNoValue;
  require_plain(tensor);
  return memory_.contains(storage_of(tensor)) ? kNoValue : add_value(tensor, source);
}

void Recorder::add_opaque(const at::Tensor& tensor, Routine zero, const char* cause) {
  memory_.emplace(storage_of(tensor),
                  Memory{WeakStorage(tensor.storage()), Source::kOpaque, kNoValue, opaque_.size(), 0});
  opaque_.push_back({std::move(zero), cause, Layout::of(tensor, 0)});
}

bool Recorder::is_local(const at::Tensor& tensor) const {
  const auto known = is_plain(tensor) ? memory_.find(storage_of(tensor)) : memory_.end();
  return known != memory_.end() && known->second.source != Source::kCapture;
}

const Recorder::Memory& Recorder::memory_of(const at::Tensor& tensor) {
  require_plain(tensor);
  if (!memory_.contains(storage_of(tensor))) {
    if (is_marked(tensor)) refuse("uses a sharded tensor");
    if (at::GradMode::is_enabled() && tensor.requires_grad() && !tensor.is_leaf())
      refuse(concat("captures a tensor ", describe(tensor),
                    " that is part of an earlier autograd graph, for want of a detach()"));
    graph_.inputs.push_back(add_value(tensor, Source::kCapture, recording_.captures.size()));
    recording_.captures.emplace_back(tensor);
    recording_.undo_log.add(tensor.storage());
  }
  const Memory& memory = memory_.at(storage_of(tensor));
  if (memory.source == Source::kCapture && holders_.try_emplace(identity_of(tensor), tensor).second)
    recording_.captures[memory.index].add_holder(tensor);
  return memory;
}

Operand Recorder::operand_for(const at::Tensor& tensor, bool is_written) {
  if (!tensor.defined()) return {};
  if (is_wrapped_number(tensor)) {
    graph_.values.push_back({Layout::of(tensor, 0), copy_of_wrapped_number(tensor)});
    return {static_cast<ValueId>(graph_.values.size() - 1)};
  }
  const Memory& memory = memory_of(tensor);
  if (memory.source == Source::kOpaque) refuse(opaque_[memory.index].cause);
  if (is_written && memory.source == Source::kArgument) recording_.writes_argument[memory.index] = true;
  if (is_written && memory.source == Source::kCapture)
    recording_.undo_log.before_write(memory.index, tensor.scalar_type());
  Layout layout = Layout::of(tensor, memory.origin);
  // An operator may resize what it writes to, and a routine's result may differ in strides that do not matter.
  const bool needs_own_tensor = is_written || memory.source == Source::kRoutine;
  if (!needs_own_tensor && layout == graph_.values[memory.value].layout) return {memory.value};
  return {memory.value, std::move(layout)};
}

Argument Recorder::argument_for(const c10::IValue& value, bool is_written) {
  return argument_of(value, is_written, [&](const at::Tensor& tensor) { return operand_for(tensor, is_written); });
}

at::Generator Recorder::generator_for(std::span<const c10::IValue> arguments) {
  std::optional<c10::Device> device;
  at::Generator generator;
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator()) generator = argument.toGenerator();
    if (argument.isDevice()) device = argument.toDevice();
    for_each_tensor(argument, [&](const at::Tensor& tensor) { device = device.value_or(tensor.device()); });
  }
  if (!generator.defined()) generator = default_generator(device.value_or(at::kCPU));
  if (streams_.follow(generator)) recording_.undo_log.add(generator);
  return generator;
}

bool Recorder::zeroes_opaque(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  if (!is_zero_in_place(op.schema())) return false;
  const at::Tensor& tensor = arguments[0].toTensor();
  const Memory& memory = memory_of(tensor);
  if (memory.source != Source::kOpaque || opaque_[memory.index].layout != Layout::of(tensor, 0)) return false;
  call(opaque_[memory.index].zero);
  return true;
}

bool Recorder::is_given_pretended(std::span<const c10::IValue> arguments) {
  bool pretends = false;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      pretends = pretends || (!is_wrapped_number(tensor) && memory_of(tensor).is_pretended);
    });
  }
  return pretends;
}

void Recorder::check_for_host_reads(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments,
                                    bool pretends) {
  const bool reads = reads_values_on_the_host(op);
  if (!reads && !has_shape_from_data(op, arguments)) return;
  const std::string backward = current_backward_function();
  const std::string call = op.schema().name() + (backward.empty() ? "" : " in " + backward);
  const std::string cause =
      reads ? "reads a tensor's value on the host, as .item(), clip_grad_norm_, one_hot and others do (" + call + ")"
            : "calls " + call + ", whose result's shape depends on data";
  pretends ? refuse(cause) : object(cause);
}

void Recorder::on_call(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (before_operator && !is_in_body_) before_operator();
  const ThreadKeysGuard below_autograd(kernel_keys());
  const c10::FunctionSchema& schema = op.schema();
  const std::span<const c10::IValue> arguments = arguments_of(op, &stack);
  if (zeroes_opaque(op, arguments)) return;  // whose result is its argument
  if (is_decided_by_layouts(op, arguments)) return op.callBoxed(stack);
  if (only_makes_views(op)) {
    for (const c10::IValue& argument : arguments)
      for_each_tensor(argument, [&](const at::Tensor& tensor) { memory_of(tensor); });
    return op.callBoxed(stack);
  }
  const bool pretends = is_given_pretended(arguments);
  check_for_host_reads(op, arguments, pretends);

  Node node{.op = op, .grad_mode = at::GradMode::is_enabled()};
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& formal = schema.arguments()[i];
    node.arguments.push_back(argument_for(arguments[i], is_written(formal) || is_running_statistic(formal)));
  }
  const at::Generator generator = draws_random_numbers(op) ? generator_for(arguments) : at::Generator();
  if (generator.defined()) streams_.before_draw(generator);
  op.callBoxed(stack);
  if (generator.defined()) streams_.after_draw(generator);

  for (const c10::IValue& returned : std::span(stack).last(schema.returns().size())) {
    if (returned.isScalar()) node.numbers.push_back(returned);
    for_each_result(returned, [&](const at::Tensor& result) {
      node.results.push_back(add_result(result, Source::kNode));
      if (pretends && result.defined()) memory_.at(storage_of(result)).is_pretended = true;
      poison_if_uninitialised(op, result);
    });
  }
  graph_.nodes.push_back(std::move(node));
}

std::vector<at::Tensor> Recorder::call(Routine routine, std::vector<at::Tensor> arguments,
                                       const std::function<void()>& body) {
  const Switch paused(nullptr);
  const auto shared = std::make_shared<const Routine>(std::move(routine));
  Node node{.routine = shared};
  for (const at::Tensor& argument : arguments)
    node.arguments.push_back({Argument::Kind::kTensor, {}, {operand_for(argument)}});
  const std::size_t index = graph_.nodes.size();
  graph_.nodes.push_back(std::move(node));
  const auto run_body = [&] {
    const Switch resumed(this);
    const auto leave = c10::make_scope_exit([this, outer = std::exchange(is_in_body_, true)] { is_in_body_ = outer; });
    body();
    graph_.nodes[index].body = static_cast<std::int32_t>(graph_.nodes.size() - index - 1);
  };
  Invocation invocation{std::move(arguments), run_body, &recording_.evidence};
  try {
    rehearse(*shared, invocation);
  } catch (...) {
    recording_.is_whole = false;  // the program may catch it, and the node would stay
    throw;
  }
  for (const at::Tensor& result : invocation.results)
    graph_.nodes[index].results.push_back(add_result(result, Source::kRoutine));
  return std::move(invocation.results);
}

void Recorder::finish(std::span<const at::Tensor> outputs) {
  const Switch paused(nullptr);
  recording_.generators = streams_.finish();
  for (const at::Tensor& output : outputs) {
    graph_.outputs.push_back(operand_for(output));
    recording_.evidence.note(output);
  }
}

}  // namespace heddle::graph
