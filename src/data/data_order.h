#pragma once

#include <cstdint>
#include <optional>

namespace heddle {

/// What a job and its loaders share.
struct DataOrder {
  /// Set by `Fabric::seed`, which may come after a loader is made.
  std::optional<std::uint64_t> seed;
  /// The number of `Fabric::seed` calls so far.
  std::uint64_t seedings = 0;
  /// Of the last shuffled batch. Backward compares it across ranks: one that began an extra pass shuffles differently.
  std::uint64_t epoch = 0;
};

}  // namespace heddle
