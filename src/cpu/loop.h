#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace heddle {

/// Arithmetic on each element of some arrays, in one pass over memory. It is interpreted a tile at a time, so that
/// decoding costs little and intermediate values stay in L1. All values are floats, and truth is 0 or 1.
class Loop {
 public:
  static constexpr std::size_t kMostInstructions = 72;
  static constexpr std::size_t kMostArrays = 24;

  enum class Op : std::uint8_t {
    // These take no other instruction's result,
    kLoad,
    kConstant,
    // these take one,
    kRoundToBFloat16,
    kNegate,
    kAbs,
    kSqrt,
    kExp,
    kLog,
    kLog1p,
    kSigmoid,
    kTanh,
    kErf,
    kGelu,
    kGeluSlope,
    // these two,
    kAdd,
    kSubtract,
    kMultiply,
    kDivide,
    kMin,
    kMax,
    kLess,
    kLessOrEqual,
    kEqual,
    // and this three.
    kSelect,
  };
  static constexpr int arity(Op op) { return op <= Op::kConstant ? 0 : op < Op::kAdd ? 1 : op < Op::kSelect ? 2 : 3; }

  struct Instruction {
    Op op;
    /// The positions of earlier instructions. For a load, the first is that of an array.
    std::int32_t first = 0;
    std::int32_t second = 0;
    std::int32_t third = 0;
    float constant = 0;
  };

  enum class Type : std::uint8_t { kFloat, kBFloat16, kBool };

  struct Array {
    Type type;
    /// In elements, one for each dimension of the loop.
    std::vector<std::int64_t> strides;
    /// The instruction whose result it gets, or -1. Then no other array may overlap it. A load gives its old values.
    std::int32_t stored = -1;
  };

  class Worker;

  /// `sizes` go from the outermost dimension in, and none is 0. Each array has at most one load.
  Loop(std::span<const std::int64_t> sizes, std::vector<Array> arrays, std::span<const Instruction> instructions);

  /// Then decoding takes longer than the arithmetic.
  [[nodiscard]] bool has_small_tiles() const { return tile_rows_ * tile_columns_ < 32; }
  /// Whether an array that is only read and one that is stored may have the same address.
  [[nodiscard]] bool may_share(std::int32_t read, std::int32_t stored) const;

  /// Takes the address of each array's first element.
  void run(std::span<std::byte* const> addresses) const;

 private:
  /// An instruction, with registers for positions, or a store.
  struct Step {
    Instruction instruction;
    std::int32_t result = 0;
    /// Or -1.
    std::int32_t stored_in = -1;
    /// It computes nothing, and `result` has the values.
    bool only_stores = false;
  };

  void merge_dimensions(std::span<const std::int64_t> sizes);
  [[nodiscard]] bool is_same_in_all_tiles(const Instruction& instruction) const;
  void schedule(std::span<const Instruction> instructions);
  void find_lifetimes(std::span<const Instruction> instructions);
  [[nodiscard]] bool is_read_before(std::int32_t read, std::int32_t stored) const;
  void assign_registers(std::size_t instructions);

  /// At least two. The last are a tile's rows and columns.
  std::vector<std::int64_t> sizes_;
  std::vector<Array> arrays_;
  std::int64_t tile_rows_ = 1;
  std::int64_t tile_columns_ = 1;
  std::int64_t tiles_ = 1;
  std::int64_t least_tiles_per_thread_ = 1;
  /// For each thread's first tile, and for every tile.
  std::vector<Step> prologue_;
  std::vector<Step> steps_;
  /// For each array, the last of the steps that uses its old values, and the one that stores it. Or -1.
  std::vector<std::int32_t> last_read_;
  std::vector<std::int32_t> stored_at_;
};

}  // namespace heddle
