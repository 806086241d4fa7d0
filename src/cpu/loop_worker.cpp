#include "cpu/loop_worker.h"

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "compat/bfloat16.h"
#include "compat/parallel.h"
#include "cpu/float_math.h"
#include "cpu/product_block.h"
#include "cpu/vectorised.h"

namespace heddle {
namespace {

using Truth = std::uint8_t;

/// What needs no rounding keeps its bits, even NaN's: a copy may be of data that is only packed as bf16.
[[gnu::always_inline]] inline std::uint16_t bfloat16_bits(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return (bits & 0xFFFF) == 0 ? bits >> 16 : c10::detail::round_to_nearest_even(value);
}

[[gnu::always_inline]] inline void put(float& to, float value) { to = value; }
[[gnu::always_inline]] inline void put(c10::BFloat16& to, float value) { to.x = bfloat16_bits(value); }
[[gnu::always_inline]] inline void put(Truth& to, float value) { to = value != 0 ? 1 : 0; }

template <class T>
[[gnu::always_inline]] inline float get(const T& from) {
  return static_cast<float>(from);
}
[[gnu::always_inline]] inline float get(const Truth& from) { return from != 0 ? 1 : 0; }

template <Loop::Op Which>
[[gnu::always_inline]] inline float evaluate(float a, float b, float c) {
  using enum Loop::Op;
  switch (Which) {
    case kRoundToBFloat16:
      return std::bit_cast<float>(std::uint32_t{bfloat16_bits(a)} << 16);
    case kNegate:
      return -a;
    case kAbs:
      return std::fabs(a);
    case kSqrt:
      return std::sqrt(a);
    case kExp:
      return float_math::exp(a);
    case kLog:
      return float_math::log(a);
    case kLog1p:
      return float_math::log1p(a);
    case kSigmoid:
      return float_math::sigmoid(a);
    case kTanh:
      return float_math::tanh(a);
    case kErf:
      return float_math::erf(a);
    case kGelu:
      return float_math::gelu(a);
    case kGeluSlope:
      return float_math::gelu_slope(a);
    case kAdd:
      return a + b;
    case kSubtract:
      return a - b;
    case kMultiply:
      return a * b;
    case kDivide:
      return a / b;
    case kMin:
      return a < b || std::isnan(a) ? a : b;
    case kMax:
      return a > b || std::isnan(a) ? a : b;
    case kLess:
      return a < b ? 1 : 0;
    case kLessOrEqual:
      return a <= b ? 1 : 0;
    case kEqual:
      return a == b ? 1 : 0;
    default:
      return a != 0 ? b : c;
  }
}

/// Does nothing unless `op` is `Which`. The result may be where an input is.
template <Loop::Op Which>
[[gnu::always_inline]] inline bool compute_if(Loop::Op op, const float* a, const float* b, const float* c,
                                              float* result, std::int64_t count) {
  if (op != Which) return false;
  constexpr int kArity = Loop::arity(Which);
  HEDDLE_INDEPENDENT_ITERATIONS
  for (std::int64_t i = 0; i < count; ++i)
    result[i] = evaluate<Which>(a[i], kArity > 1 ? b[i] : 0, kArity > 2 ? c[i] : 0);
  return true;
}

constexpr int kFirstComputed = static_cast<int>(Loop::Op::kConstant) + 1;
using ComputedOps = std::make_integer_sequence<int, static_cast<int>(Loop::Op::kSelect) + 1 - kFirstComputed>;

template <int... Index>
[[gnu::always_inline]] inline void compute(Loop::Op op, const float* a, const float* b, const float* c, float* result,
                                           std::int64_t count, std::integer_sequence<int, Index...> /*all*/) {
  (compute_if<static_cast<Loop::Op>(kFirstComputed + Index)>(op, a, b, c, result, count) || ...);
}

}  // namespace

Loop::Worker::Worker(const Loop& loop, std::span<std::byte* const> addresses) : loop_(loop), addresses_(addresses) {}

template <class T>
Loop::Worker::Window<T> Loop::Worker::window(std::int32_t array) const {
  const std::vector<std::int64_t>& strides = loop_.arrays_[array].strides;
  const std::int64_t down = strides[strides.size() - 2];
  const std::int64_t along = strides.back();
  T* data = reinterpret_cast<T*>(addresses_[array]) + plane_offsets_[array] + (row_ * down) + (column_ * along);
  return {data, down, along, along == 1 && (rows_ == 1 || down == columns_)};
}

template <class T>
const float* Loop::Worker::load(std::int32_t array, float* to) const {
  const auto [data, down, along, is_dense] = window<const T>(array);
  if constexpr (std::is_same_v<T, float>) {
    if (is_dense && (loop_.stored_at_[array] < 0 || loop_.is_read_before(array, array))) return data;
  }
  const bool is_one_run = is_dense || (down == 0 && along == 0);
  const std::int64_t length = is_one_run ? rows_ * columns_ : columns_;
  for (std::int64_t row = 0; row < (is_one_run ? 1 : rows_); ++row) {
    const T* from = data + (row * down);
    float* __restrict run = to + (row * length);
    if (along == 1) {
      for (std::int64_t i = 0; i < length; ++i) run[i] = get(from[i]);
    } else if (along == 0) {
      for (std::int64_t i = 0; i < length; ++i) run[i] = get(*from);
    } else {
      for (std::int64_t i = 0; i < length; ++i) run[i] = get(from[i * along]);
    }
  }
  return to;
}

template <class T>
void Loop::Worker::store(std::int32_t array, const float* from) const {
  const auto [data, down, along, is_dense] = window<T>(array);
  const std::int64_t length = is_dense ? rows_ * columns_ : columns_;
  for (std::int64_t row = 0, rows = is_dense ? 1 : rows_; row < rows; ++row, from += length) {
    T* __restrict run = data + (row * down);
    if (along == 1) {
      for (std::int64_t i = 0; i < length; ++i) put(run[i], from[i]);
    } else {
      for (std::int64_t i = 0; i < length; ++i) put(run[i * along], from[i]);
    }
  }
}

void Loop::Worker::run(const Step& step) {
  const auto& [op, first, second, third, constant] = step.instruction;
  const std::int64_t count = rows_ * columns_;
  const Type stored_type = step.stored_in >= 0 ? loop_.arrays_[step.stored_in].type : Type::kBool;
  float* result = registers_[step.result].data();
  if (arity(op) > 0) {
    const bool is_direct = stored_type == Type::kFloat && window<float>(step.stored_in).is_dense;
    if (is_direct) result = window<float>(step.stored_in).data;
    compute(op, values_[first], values_[arity(op) > 1 ? second : first], values_[arity(op) > 2 ? third : first], result,
            count, ComputedOps());
    values_[step.result] = result;
    if (is_direct) return;
  } else if (op == Op::kLoad) {
    const Type type = loop_.arrays_[first].type;
    values_[step.result] = type == Type::kFloat  ? load<float>(first, result)
                           : type == Type::kBool ? load<Truth>(first, result)
                                                 : load<c10::BFloat16>(first, result);
  } else if (!step.only_stores) {
    std::fill_n(result, count, float{constant});
    values_[step.result] = result;
  }
  if (step.stored_in < 0) return;
  const float* values = values_[step.result];
  stored_type == Type::kFloat  ? store<float>(step.stored_in, values)
  : stored_type == Type::kBool ? store<Truth>(step.stored_in, values)
                               : store<c10::BFloat16>(step.stored_in, values);
}

void Loop::Worker::enter_plane(std::int64_t plane) {
  std::fill_n(plane_offsets_.begin(), loop_.arrays_.size(), 0);
  for (std::size_t dim = loop_.sizes_.size() - 2; dim-- > 0; plane /= loop_.sizes_[dim]) {
    const std::int64_t index = plane % loop_.sizes_[dim];
    for (std::size_t i = 0; i < loop_.arrays_.size(); ++i) plane_offsets_[i] += index * loop_.arrays_[i].strides[dim];
  }
}

void Loop::Worker::run(std::int64_t first_tile, std::int64_t end) {
  const std::int64_t rows = loop_.sizes_[loop_.sizes_.size() - 2];
  const std::int64_t columns = loop_.sizes_.back();
  const std::int64_t across = divide_up(columns, loop_.tile_columns_);
  const std::int64_t down = divide_up(rows, loop_.tile_rows_);
  std::int64_t plane = first_tile / (across * down);
  enter_plane(plane);
  rows_ = loop_.tile_rows_;
  columns_ = loop_.tile_columns_;
  // The prologue takes the place of the tile before the first, so that the steps' code is inlined only once.
  for (std::int64_t tile = first_tile - 1; tile < end; ++tile) {
    for (const Step& step : tile < first_tile ? loop_.prologue_ : loop_.steps_) run(step);
    if (tile < first_tile) {
      row_ = first_tile / across % down * loop_.tile_rows_;
      column_ = first_tile % across * loop_.tile_columns_;
    } else {
      column_ = column_ + columns_ < columns ? column_ + columns_ : 0;
      if (column_ == 0) row_ = row_ + rows_ < rows ? row_ + rows_ : 0;
      if (column_ == 0 && row_ == 0) enter_plane(++plane);
    }
    rows_ = std::min(loop_.tile_rows_, rows - row_);
    columns_ = std::min(loop_.tile_columns_, columns - column_);
  }
}

namespace {

HEDDLE_VECTORISED void run_tiles(const Loop& loop, std::span<std::byte* const> addresses, std::int64_t first,
                                 std::int64_t end) {
  Loop::Worker(loop, addresses).run(first, end);
}

}  // namespace

void Loop::run(std::span<std::byte* const> addresses) const {
  in_pieces(tiles_, threads_for(tiles_, least_tiles_per_thread_), 2 * least_tiles_per_thread_,
            [&](std::int64_t first, std::int64_t end) { run_tiles(*this, addresses, first, end); });
}

}  // namespace heddle
