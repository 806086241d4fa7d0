#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/layout.h"

/// A list of ATen operators, and of Heddle's own calls between them.
namespace heddle::graph {

class Evidence;

using ValueId = std::int32_t;
inline constexpr ValueId kNoValue = -1;

/// A tensor that is given to the graph, or that a node returns. Nodes may write to it. A number, such as a size that is
/// not known until the graph runs, is a wrapped number.
struct Value {
  /// Empty if it is not known until the graph runs.
  std::optional<Layout> layout;
  /// Defined if the value is always this tensor.
  at::Tensor constant = {};
  c10::Device device = at::kCPU;
  /// Set if it has no tensor, and lies at this byte of the run's arena.
  std::optional<std::int64_t> arena_offset = {};
  /// If this returns a tensor, the kernel that makes the value uses that memory.
  std::function<at::Tensor()> placed_by = {};
};

/// A value, or another window on its memory. Views therefore need no nodes.
struct Operand {
  ValueId value = kNoValue;
  std::optional<Layout> view = {};
};

struct Argument {
  /// The last two unwrap their operands. For `kNumbers`, `constant` is an empty list of the right type.
  enum class Kind : std::uint8_t { kConstant, kTensor, kTensors, kOptionalTensors, kNumber, kNumbers };

  Kind kind = Kind::kConstant;
  c10::IValue constant = {};
  std::vector<Operand> operands = {};
  bool is_written = false;
};

/// What a routine is called with.
struct Invocation {
  std::vector<at::Tensor> arguments;
  /// Runs the nodes that belong to the routine.
  c10::function_ref<void()> run_body;
  /// Null except in a dry run.
  Evidence* evidence;
  std::vector<at::Tensor> results = {};
};

/// Work that is not an operator, such as an optimizer's step. It runs in the modes of the graph's caller.
struct Routine {
  /// With any numbers that it depends on, as recordings are compared by their text.
  std::string name;
  std::function<void(Invocation&)> run;
  /// For a dry run: it changes nothing that lasts, and returns tensors of the right shapes. Empty does nothing.
  std::function<void(Invocation&)> stand_in = {};
  /// It can be left out if its results are not used.
  bool is_pure = false;
  /// It may run after later operators, unless they write to its arguments.
  bool can_wait = false;
  /// Where it would copy its first argument to, if anywhere yet. Until it runs, nothing else uses that memory.
  std::function<at::Tensor()> offer_memory = {};
  /// It may find that the graph does not fit this call, which then starts again.
  bool may_restart = false;
  /// A call that starts again may run it twice.
  bool can_repeat = false;
};

using Addresses = std::span<std::byte* const>;

/// Work on the CPU's raw memory. Its node's results are allocated first, and are among what it writes.
struct Kernel {
  /// Positions among what it reads, and among what it writes.
  struct Pair {
    std::size_t read;
    std::size_t written;
  };

  std::string name;
  /// Takes the address of each operand's first element, or null where there is no value. Empty does nothing.
  std::function<void(Addresses)> run;
  /// Operands that may have one address.
  std::vector<Pair> may_share = {};
};

/// Has an operator, a routine or a kernel. A routine's arguments are single tensors.
struct Node {
  std::optional<c10::OperatorHandle> op = {};
  std::shared_ptr<const Routine> routine = {};
  std::shared_ptr<const Kernel> kernel = {};
  std::vector<Argument> arguments = {};
  /// One for each tensor that it returns, in lists too. `kNoValue` for those that are undefined, or not new memory.
  std::vector<ValueId> results = {};
  /// Its other results, which later nodes take for granted.
  std::vector<c10::IValue> numbers = {};
  /// How many of the nodes that follow belong to this routine.
  std::int32_t body = 0;
  /// Some kernels keep less for backward without it.
  bool grad_mode = false;
};

struct Graph {
  std::vector<Value> values = {};
  std::vector<ValueId> inputs = {};
  std::vector<Node> nodes = {};
  std::vector<Operand> outputs = {};
  /// How many of the inputs are arguments. The rest are captures, no two of which share memory.
  std::size_t arguments = 0;
  std::int64_t arena_bytes = 0;
  /// Its operators are those that a model calls, as in a .pt2 file, and autograd and autocast see them run. Views have
  /// nodes, every result of an operator has a place in `results`, and no pass applies.
  bool is_above_autograd = false;

  [[nodiscard]] const Layout& layout_of(const Operand& operand) const {
    return operand.view ? *operand.view : values[operand.value].layout.value();
  }
};

/// An operator's argument, with `operand_for(tensor)` in place of each of its tensors.
template <class OperandFor>
Argument argument_of(const c10::IValue& value, bool is_written, const OperandFor& operand_for) {
  using enum Argument::Kind;
  if (value.isTensor() && value.toTensor().defined()) return {kTensor, {}, {operand_for(value.toTensor())}, is_written};
  if (!value.isTensorList() && !value.isOptionalTensorList()) return {kConstant, value};
  Argument list{value.isTensorList() ? kTensors : kOptionalTensors, {}, {}, is_written};
  for (const c10::IValue& element : value.toListRef())
    list.operands.push_back(element.isTensor() ? operand_for(element.toTensor()) : Operand());
  return list;
}

template <class Visit>
void for_each_operand(const Node& node, const Visit& visit) {
  for (const Argument& argument : node.arguments) {
    for (const Operand& operand : argument.operands) {
      if (operand.value != kNoValue) visit(operand);
    }
  }
}

template <class Visit>
void for_each_written(const Node& node, const Visit& visit) {
  for (const Argument& argument : node.arguments) {
    for (const Operand& operand : argument.operands) {
      if (argument.is_written && operand.value != kNoValue) visit(operand);
    }
  }
}

/// Calls `visit` with each tensor among an operator's results, undefined ones too, in the order of `Node::results`.
template <class Visit>
void for_each_result(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) for_each_result(element, visit);
  }
}

}  // namespace heddle::graph
