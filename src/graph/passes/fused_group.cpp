#include "graph/passes/fused_group.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <bit>

namespace heddle::graph {
namespace {

bool is_same_array(const Operand& first, const Operand& second) {
  return first.value == second.value && first.view == second.view;
}

}  // namespace

bool FusedGroup::clashes(const Operand& first, const Operand& second) const {
  return !is_same_array(first, second) && usages_->may_overlap(first.value, *first.view, second.value, *second.view);
}

bool FusedGroup::can_take(const Assignment& assignment) const {
  const Operand& target = assignment.target;
  if (target.view->sizes != sizes_ || target.view->outermost_first() != order_ ||
      instructions_.size() + assignment.instructions.size() >= Loop::kMostInstructions ||
      accesses_.size() + assignment.reads.size() >= Loop::kMostArrays) {
    return false;
  }
  const auto clashes_with_a_read = [&](const Operand& written) {
    return std::ranges::any_of(assignment.reads, [&](const Operand& read) { return clashes(read, written); });
  };
  return !clashes_with_a_read(target) && std::ranges::none_of(accesses_, [&](const Access& access) {
    return clashes(access.operand, target) || (access.stored >= 0 && clashes_with_a_read(access.operand));
  });
}

std::size_t FusedGroup::access_for(const Operand& operand) {
  const auto found =
      std::ranges::find_if(accesses_, [&](const Access& each) { return is_same_array(each.operand, operand); });
  if (found != accesses_.end()) return found - accesses_.begin();
  accesses_.push_back({operand});
  return accesses_.size() - 1;
}

std::int32_t FusedGroup::append(const Loop::Instruction& instruction) {
  const auto fields = [](const Loop::Instruction& each) {
    return std::tuple(each.op, each.first, each.second, each.third, std::bit_cast<std::uint32_t>(each.constant));
  };
  const auto position = std::ranges::find(instructions_, fields(instruction), fields) - instructions_.begin();
  if (position == std::ssize(instructions_)) instructions_.push_back(instruction);
  return static_cast<std::int32_t>(position);
}

void FusedGroup::take(Node node, const Assignment& assignment) {
  std::vector<std::int32_t> positions;
  for (Loop::Instruction instruction : assignment.instructions) {
    if (instruction.op == Loop::Op::kLoad) {
      const std::size_t index = access_for(assignment.reads[instruction.first]);
      Access& access = accesses_[index];
      if (access.current < 0) access.current = append({Loop::Op::kLoad, static_cast<std::int32_t>(index)});
      positions.push_back(access.current);
      continue;
    }
    const std::array inputs = {&instruction.first, &instruction.second, &instruction.third};
    for (int i = 0; i < Loop::arity(instruction.op); ++i) *inputs[i] = positions[*inputs[i]];
    positions.push_back(append(instruction));
  }
  Access& target = accesses_[access_for(assignment.target)];
  target.current = target.stored = positions[assignment.result];
  // Later operators see what they would have read from memory.
  if (target.operand.view->dtype == at::kBFloat16) target.current = append({Loop::Op::kRoundToBFloat16, target.stored});
  if (node.results[0] != kNoValue) target.is_made_here = true;
  nodes_.push_back(std::move(node));
}

bool FusedGroup::conflicts_with(const Graph& graph, const Node& node) const {
  for (const Argument& argument : node.arguments) {
    for (const Operand& operand : argument.operands) {
      const auto conflicts = [&](const Access& access) {
        // An operator may resize what it writes, and needs even what it does not read to exist.
        if (access.operand.value == operand.value && (access.is_made_here || graph.layout_of(operand).elements() == 0))
          return true;
        return (access.stored >= 0 || argument.is_written) &&
               usages_->may_overlap(access.operand.value, *access.operand.view, operand.value,
                                    graph.layout_of(operand));
      };
      if (operand.value != kNoValue && std::ranges::any_of(accesses_, conflicts)) return true;
    }
  }
  return false;
}

bool FusedGroup::can_wait() const {
  return c10::multiply_integers(sizes_) <= kFewElements && std::ranges::none_of(accesses_, [&](const Access& access) {
           return access.stored >= 0 && !access.is_made_here &&
                  (*usages_)[access.operand.value].owner != Usage::Owner::kGraph;
         });
}

bool FusedGroup::is_used_elsewhere(ValueId value) const {
  std::int32_t uses = 0;
  for (const Node& node : nodes_)
    for_each_operand(node, [&](const Operand& operand) { uses += operand.value == value ? 1 : 0; });
  return (*usages_)[value].uses > uses;
}

bool FusedGroup::is_better_as_operators(const Loop& loop) const {
  if (c10::multiply_integers(sizes_) <= kFewElements) return false;
  const auto count = [&](const auto& test) { return std::ranges::count_if(accesses_, test, &Access::operand); };
  const auto count_of = [&](c10::ScalarType dtype) {
    return count([&](const Operand& each) { return each.view->dtype == dtype; });
  };
  const bool has_gaps = count([&](const Operand& each) { return each.view->strides[order_.back()] > 1; }) > 0;
  const bool copies = std::ranges::any_of(
      nodes_, [](const Node& node) { return aten_name(node) == "clone" || aten_name(node) == "copy_"; });
  // LibTorch transposes in blocks, and has the CPU's own instructions for bool and bf16.
  return loop.has_small_tiles() || (has_gaps && copies) || count_of(at::kBool) == std::ssize(accesses_) ||
         (nodes_.size() == 1 && count_of(at::kFloat) < std::ssize(accesses_));
}

void FusedGroup::emit(Rewriter& out) {
  const auto in_order = [&](const c10::DimVector& numbers) {
    std::vector<std::int64_t> ordered;
    for (const std::int64_t dim : order_) ordered.push_back(numbers[dim]);
    return ordered;
  };
  std::array<std::vector<Operand>, 2> operands;  // those that are only read, and those that are written
  std::vector<ValueId> makes;
  std::vector<Loop::Array> arrays;
  std::vector<std::int32_t> array_of(accesses_.size());
  for (const bool written : {false, true}) {
    for (std::size_t index = 0; index < accesses_.size(); ++index) {
      const auto& [operand, current, stored, is_made_here] = accesses_[index];
      if ((stored >= 0) != written || (is_made_here && !is_used_elsewhere(operand.value))) continue;
      if (is_made_here) makes.push_back(operand.value);
      array_of[index] = static_cast<std::int32_t>(arrays.size());
      arrays.push_back({*loop_type_of(operand.view->dtype), in_order(operand.view->strides), stored});
      operands[written ? 1 : 0].push_back(operand);
    }
  }
  if (operands[1].empty()) return;
  for (Loop::Instruction& instruction : instructions_) {
    if (instruction.op == Loop::Op::kLoad) instruction.first = array_of[instruction.first];
  }
  std::string name = "loop of";
  for (const Node& node : nodes_) name.append(" ").append(aten_name(node));
  Loop loop(in_order(sizes_), std::move(arrays), instructions_);
  if (is_better_as_operators(loop)) {
    for (Node& node : nodes_) out.keep(std::move(node));
    return;
  }
  std::vector<Kernel::Pair> may_share;
  for (std::size_t read = 0; read < operands[0].size(); ++read) {
    for (std::size_t written = 0; written < operands[1].size(); ++written) {
      if (loop.may_share(read, operands[0].size() + written)) may_share.push_back({read, written});
    }
  }
  out.launch({std::move(name), [loop = std::move(loop)](Addresses at) { loop.run(at); }, std::move(may_share)},
             std::move(operands[0]), std::move(operands[1]), std::move(makes));
}

}  // namespace heddle::graph
