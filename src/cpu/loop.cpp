// Turns a loop's instructions into steps over registers. loop_worker.cpp runs them.

#include "cpu/loop.h"

#include <algorithm>
#include <array>
#include <utility>

#include "cpu/loop_worker.h"
#include "cpu/product_block.h"

namespace heddle {
namespace {

template <class Instruction, class Visit>
void for_each_input(Instruction& instruction, const Visit& visit) {
  const std::array inputs = {&instruction.first, &instruction.second, &instruction.third};
  for (int i = 0; i < Loop::arity(instruction.op); ++i) visit(*inputs[i]);
}

/// Roughly, in additions.
std::int64_t cost_of(Loop::Op op) {
  using enum Loop::Op;
  return op == kLoad || op == kDivide ? 4 : op >= kSqrt && op <= kGeluSlope ? 12 : 1;
}

}  // namespace

Loop::Loop(std::span<const std::int64_t> sizes, std::vector<Array> arrays, std::span<const Instruction> instructions)
    : arrays_(std::move(arrays)) {
  merge_dimensions(sizes);
  const std::int64_t rows = sizes_[sizes_.size() - 2];
  tile_columns_ = std::min(sizes_.back(), Worker::kTile);
  tile_rows_ = std::min(rows, Worker::kTile / tile_columns_);
  tiles_ = divide_up(rows, tile_rows_) * divide_up(sizes_.back(), tile_columns_);
  for (std::size_t dim = 0; dim + 2 < sizes_.size(); ++dim) tiles_ *= sizes_[dim];
  schedule(instructions);
  find_lifetimes(instructions);
  assign_registers(instructions.size());

  constexpr std::int64_t kLeastCostPerThread = 1 << 17;
  std::int64_t cost = 1;
  for (const Step& step : steps_) cost += cost_of(step.instruction.op) + (step.stored_in >= 0 ? cost_of(Op::kLoad) : 0);
  least_tiles_per_thread_ = divide_up(kLeastCostPerThread, cost * tile_rows_ * tile_columns_);
}

void Loop::merge_dimensions(std::span<const std::int64_t> sizes) {
  const std::vector<Array> given = arrays_;
  for (Array& array : arrays_) array.strides.clear();
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] == 1) continue;
    const auto continues = [&](const Array& merged, const Array& array) {
      return merged.strides.back() == array.strides[dim] * sizes[dim];
    };
    if (sizes_.empty() || !std::ranges::equal(arrays_, given, continues)) {
      sizes_.push_back(1);
      for (Array& array : arrays_) array.strides.emplace_back();
    }
    sizes_.back() *= sizes[dim];
    for (std::size_t i = 0; i < given.size(); ++i) arrays_[i].strides.back() = given[i].strides[dim];
  }
  while (sizes_.size() < 2) {
    sizes_.insert(sizes_.begin(), 1);
    for (Array& array : arrays_) array.strides.insert(array.strides.begin(), 0);
  }
}

bool Loop::is_same_in_all_tiles(const Instruction& instruction) const {
  if (instruction.op != Op::kLoad) return instruction.op == Op::kConstant;
  const Array& array = arrays_[instruction.first];
  return array.stored < 0 && (array.strides.back() == 0 || tile_columns_ == sizes_.back()) &&
         std::all_of(array.strides.begin(), array.strides.end() - 1, [](std::int64_t stride) { return stride == 0; });
}

void Loop::schedule(std::span<const Instruction> instructions) {
  std::vector<bool> is_needed(instructions.size());
  for (const Array& array : arrays_) {
    if (array.stored >= 0) is_needed[array.stored] = true;
  }
  // An array is stored as soon as its values exist and its old ones have been loaded.
  std::vector<std::int32_t> stored_after(arrays_.size());
  std::ranges::transform(arrays_, stored_after.begin(), &Array::stored);
  for (auto index = static_cast<std::int32_t>(instructions.size()); index-- > 0;) {
    const Instruction& instruction = instructions[index];
    if (!is_needed[index]) continue;
    for_each_input(instruction, [&](std::int32_t input) { is_needed[input] = true; });
    if (instruction.op == Op::kLoad && arrays_[instruction.first].stored >= 0)
      stored_after[instruction.first] = std::max(stored_after[instruction.first], index);
  }
  for (std::int32_t index = 0; index < std::ssize(instructions); ++index) {
    if (!is_needed[index]) continue;
    const Instruction& instruction = instructions[index];
    (is_same_in_all_tiles(instruction) ? prologue_ : steps_).push_back({instruction, index});
    for (std::int32_t array = 0; array < std::ssize(arrays_); ++array) {
      if (stored_after[array] != index) continue;
      if (arrays_[array].stored == index && arity(instruction.op) > 0 && steps_.back().stored_in < 0) {
        steps_.back().stored_in = array;
      } else {
        steps_.push_back({{Op::kConstant}, arrays_[array].stored, array, /*only_stores=*/true});
      }
    }
  }
}

void Loop::find_lifetimes(std::span<const Instruction> instructions) {
  last_read_.assign(arrays_.size(), -1);
  stored_at_.assign(arrays_.size(), -1);
  for (std::int32_t index = 0; index < std::ssize(steps_); ++index) {
    const Step& step = steps_[index];
    const auto use = [&](std::int32_t position) {
      if (instructions[position].op == Op::kLoad) last_read_[instructions[position].first] = index;
    };
    for_each_input(step.instruction, use);
    if (step.only_stores) use(step.result);
    if (step.stored_in >= 0) stored_at_[step.stored_in] = index;
  }
}

bool Loop::is_read_before(std::int32_t read, std::int32_t stored) const {
  // A step that computes may write where it reads, but a copy may not.
  return last_read_[read] < stored_at_[stored] + (steps_[stored_at_[stored]].only_stores ? 0 : 1);
}

bool Loop::may_share(std::int32_t read, std::int32_t stored) const {
  return arrays_[read].type == arrays_[stored].type && arrays_[read].strides == arrays_[stored].strides &&
         is_read_before(read, stored);
}

void Loop::assign_registers(std::size_t instructions) {
  std::vector<std::int32_t> uses(instructions);
  for (const Step& step : steps_) {
    for_each_input(step.instruction, [&](std::int32_t input) { ++uses[input]; });
    if (step.only_stores) ++uses[step.result];
  }
  std::vector<std::int32_t> register_of(instructions);
  std::vector<std::int32_t> spare;
  std::int32_t count = 0;
  for (Step& step : prologue_) {
    ++uses[step.result];  // so that it keeps its register
    step.result = register_of[step.result] = count++;
  }
  const auto use = [&](std::int32_t& position) {
    if (--uses[position] == 0) spare.push_back(register_of[position]);
    position = register_of[position];
  };
  for (Step& step : steps_) {
    for_each_input(step.instruction, use);
    if (!step.only_stores) {
      if (spare.empty()) spare.push_back(count++);
      register_of[step.result] = spare.back();
      spare.pop_back();
      ++uses[step.result];
    }
    use(step.result);
  }
}

}  // namespace heddle
