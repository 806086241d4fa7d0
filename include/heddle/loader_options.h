#pragma once

#include <cstdint>
#include <optional>

namespace heddle {

/// What a loader does when the ranks cannot all get the same number of batches: with a batch size of 1, or with
/// fewer samples than ranks.
enum class Tail : std::uint8_t {
  kAuto,    ///< `kUneven` for a sequential loader, else `kPad`.
  kPad,     ///< Repeat the epoch's first samples, so that all ranks take the same steps.
  kUneven,  ///< Visit every sample once, and leave some ranks a batch short.
};

struct LoaderOptions {
  /// Off gives this rank all of its dataset: for ranks that each hold their own data, or one that evaluates alone.
  bool shard = true;
  Tail tail = Tail::kAuto;
  /// Gives this loader its own order and random draws, in place of those of `Fabric::seed`. A loader that is built anew
  /// each epoch needs one that changes, such as the epoch's number.
  std::optional<std::uint64_t> seed = {};
};

}  // namespace heddle
