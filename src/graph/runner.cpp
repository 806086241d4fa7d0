#include "graph/runner.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <heddle/error.h>

#include <algorithm>
#include <utility>

#include "base/describe.h"
#include "base/text.h"
#include "compat/dispatch_keys.h"
#include "compat/storage.h"
#include "graph/evidence.h"

namespace heddle::graph {

/// One run.
class Runner::Frame {
 public:
  Frame(const Runner& runner, std::vector<at::Tensor> inputs, Evidence* evidence)
      : runner_(runner), graph_(runner.graph_), evidence_(evidence), tensors_(graph_.values.size()) {
    for (std::size_t i = 0; i < inputs.size(); ++i) tensors_[graph_.inputs[i]] = std::move(inputs[i]);
    if (graph_.arena_bytes > 0) arena_ = storage_on_cpu(graph_.arena_bytes);
  }

  void run(std::size_t first, std::size_t end) {
    const ThreadKeysGuard keys(graph_.is_above_autograd ? thread_keys() : kernel_keys());
    const at::AutoGradMode restore(callers_grad_mode_);
    for (std::size_t index = first; index < end; index += 1 + graph_.nodes[index].body) {
      const Node& node = graph_.nodes[index];
      node.kernel ? run_kernel(index) : node.op ? run_operator(index) : run_routine(index);
    }
  }

  [[nodiscard]] at::Tensor tensor_of(const Operand& operand) const {
    if (operand.value == kNoValue) return {};
    if (const auto offset = graph_.values[operand.value].arena_offset)
      return graph_.layout_of(operand).tensor_on(arena_, *offset);
    const at::Tensor& tensor = whole_tensor(operand.value);
    return operand.view ? operand.view->tensor_on(tensor.storage(), origin_of(tensor)) : tensor;
  }

 private:
  [[nodiscard]] const at::Tensor& whole_tensor(ValueId value) const {
    return tensors_[value].defined() ? tensors_[value] : graph_.values[value].constant;
  }

  [[nodiscard]] std::byte* address_of(const Operand& operand, bool is_written) const {
    if (operand.value == kNoValue) return nullptr;
    const std::optional<std::int64_t>& in_arena = graph_.values[operand.value].arena_offset;
    const c10::Storage& storage = in_arena ? arena_ : whole_tensor(operand.value).storage();
    // Asking to write would copy memory that is shared until it is written.
    auto* start = static_cast<std::byte*>(is_written ? storage.mutable_data() : const_cast<void*>(storage.data()));
    return start + (in_arena ? *in_arena : origin_of(whole_tensor(operand.value))) +
           (operand.view ? operand.view->offset : 0);
  }

  template <class Element>
  [[nodiscard]] c10::List<Element> list_of(const Argument& argument) const {
    c10::List<Element> list;
    list.reserve(argument.operands.size());
    for (const Operand& operand : argument.operands)
      list.push_back(operand.value == kNoValue ? Element() : Element(tensor_of(operand)));
    return list;
  }

  [[nodiscard]] c10::IValue boxed(const Argument& argument) const {
    using enum Argument::Kind;
    if (argument.kind == kConstant) return argument.constant;
    if (argument.kind == kTensor) return tensor_of(argument.operands[0]);
    if (argument.kind == kTensors) return list_of<at::Tensor>(argument);
    if (argument.kind == kOptionalTensors) return list_of<std::optional<at::Tensor>>(argument);
    if (argument.kind == kNumber) return unwrap_number(tensor_of(argument.operands[0]));
    c10::impl::GenericList numbers = argument.constant.toList().copy();
    for (const Operand& operand : argument.operands) numbers.push_back(unwrap_number(tensor_of(operand)));
    return numbers;
  }

  void release_after(std::size_t index) {
    for (const ValueId value : runner_.dying_[index]) tensors_[value].reset();
  }

  [[noreturn]] void throw_unexpected(const Node& node, const std::string& result) const {
    const std::string& name = node.op ? node.op->schema().name() : node.routine->name;
    if (graph_.is_above_autograd) throw UsageError(concat(name, " gave ", result, ", unlike in the export."));
    throw UsageError(concat("[compile] ", name, " gave ", result,
                            ", unlike when it was recorded, so it depends on data. Call it outside the function."));
  }

  void keep(const Node& node, ValueId value, const at::Tensor& result) {
    if (value == kNoValue || !runner_.is_used_[value]) return;
    const std::optional<Layout>& layout = graph_.values[value].layout;
    if (!layout || layout->fits(result)) {
      tensors_[value] = result;
    } else if (layout->has_shape_of(result) && !layout->is_conjugate && !layout->is_negated) {
      tensors_[value] = at::empty_strided(layout->sizes, layout->strides, result.options()).copy_(result);
    } else {
      throw_unexpected(node, result.defined() ? describe(result) : "no tensor");
    }
  }

  void run_operator(std::size_t index) {
    const Node& node = graph_.nodes[index];
    for (const Argument& argument : node.arguments) stack_.push_back(boxed(argument));
    release_after(index);
    if (!graph_.is_above_autograd) at::GradMode::set_enabled(node.grad_mode);
    node.op->callBoxed(stack_);  // NOLINT(bugprone-unchecked-optional-access)
    std::size_t tensors = 0;
    std::size_t numbers = 0;
    for (c10::IValue& returned : stack_) {
      if (graph_.is_above_autograd && !returned.isTensor() && !returned.isList())
        returned = returned.isScalar() ? wrap_number(returned.toScalar()) : at::Tensor();
      if (returned.isScalar() && returned != node.numbers[numbers++]) throw_unexpected(node, concat(returned));
      for_each_result(returned, [&](const at::Tensor& result) {
        if (tensors == node.results.size()) throw_unexpected(node, "more tensors");
        if (evidence_ != nullptr) poison_if_uninitialised(*node.op, result);
        keep(node, node.results[tensors++], result);
      });
    }
    if (tensors < node.results.size()) throw_unexpected(node, "fewer tensors");
    stack_.clear();
  }

  void run_kernel(std::size_t index) {
    const Node& node = graph_.nodes[index];
    for (const ValueId result : node.results) {
      const Value& value = graph_.values[result];
      if (value.arena_offset) continue;
      const at::Tensor place = value.placed_by ? value.placed_by() : at::Tensor();
      tensors_[result] = place.defined() ? value.layout->tensor_on(place.storage(), origin_of(place))
                                         : value.layout->tensor_on(storage_on_cpu(value.layout->bytes()), 0);
    }
    addresses_.clear();
    for (const Argument& argument : node.arguments) {
      for (const Operand& operand : argument.operands) addresses_.push_back(address_of(operand, argument.is_written));
    }
    if (node.kernel->run) node.kernel->run(addresses_);
    release_after(index);
  }

  void run_routine(std::size_t index) {
    const Node& node = graph_.nodes[index];
    const auto run_body = [&] { run(index + 1, index + 1 + node.body); };
    Invocation invocation{.arguments = {}, .run_body = run_body, .evidence = evidence_};
    for (const Argument& argument : node.arguments) invocation.arguments.push_back(tensor_of(argument.operands[0]));
    release_after(index);
    {
      const ThreadKeysGuard as_in_caller(callers_keys_);
      at::GradMode::set_enabled(callers_grad_mode_);
      evidence_ != nullptr ? rehearse(*node.routine, invocation) : node.routine->run(invocation);
    }
    for (std::size_t i = 0; i < node.results.size(); ++i) keep(node, node.results[i], invocation.results.at(i));
  }

  const Runner& runner_;
  const Graph& graph_;
  Evidence* evidence_;
  ThreadKeys callers_keys_ = thread_keys();
  bool callers_grad_mode_ = at::GradMode::is_enabled();
  std::vector<at::Tensor> tensors_;
  c10::Storage arena_;
  torch::jit::Stack stack_;
  c10::SmallVector<std::byte*, 32> addresses_;
};

Runner::Runner(Graph graph) : graph_(std::move(graph)), dying_(graph_.nodes.size()), is_used_(graph_.values.size()) {
  for (const Operand& output : graph_.outputs) {
    if (output.value != kNoValue) is_used_[output.value] = true;
  }
  is_seen_ = is_used_;
  for (std::size_t index = graph_.nodes.size(); index-- > 0;) {
    for_each_operand(graph_.nodes[index], [&](const Operand& operand) {
      if (!is_used_[operand.value]) dying_[index].push_back(operand.value);
      is_used_[operand.value] = true;
      if (!graph_.nodes[index].kernel) is_seen_[operand.value] = true;
    });
  }
}

std::int64_t Runner::peak_bytes() const {
  std::vector<std::int64_t> bytes(graph_.values.size());
  std::int64_t now = graph_.arena_bytes;
  std::int64_t peak = now;
  for (std::size_t index = 0; index < graph_.nodes.size(); ++index) {
    for (const ValueId value : graph_.nodes[index].results) {
      if (value == kNoValue || !is_used_[value] || graph_.values[value].arena_offset) continue;
      if (const auto& layout = graph_.values[value].layout) now += bytes[value] = layout->bytes();
    }
    peak = std::max(peak, now);
    for (const ValueId value : dying_[index]) now -= bytes[value];
  }
  return peak;
}

std::vector<at::Tensor> Runner::run(std::vector<at::Tensor> inputs, Evidence* evidence) const {
  Frame frame(*this, std::move(inputs), evidence);
  frame.run(0, graph_.nodes.size());
  std::vector<at::Tensor> outputs;
  outputs.reserve(graph_.outputs.size());
  for (const Operand& output : graph_.outputs) outputs.push_back(frame.tensor_of(output));
  return outputs;
}

}  // namespace heddle::graph
