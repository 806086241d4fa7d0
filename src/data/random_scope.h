#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>

#include "compat/dispatch_keys.h"

namespace heddle {

/// Gives LibTorch's CPU random draws on this thread a generator of their own, for the scope's lifetime. Without it a
/// dataset's augmentation would race with dropout for the global one.
class RandomScope {
 public:
  explicit RandomScope(std::uint64_t seed);
  ~RandomScope();
  RandomScope(const RandomScope&) = delete;
  RandomScope& operator=(const RandomScope&) = delete;

  /// Made on first use: most batches draw nothing.
  const at::Generator& generator();
  [[nodiscard]] bool has_drawn() const { return generator_.defined(); }

 private:
  std::uint64_t seed_;
  at::Generator generator_;
  RandomScope* outer_;
  ThreadKeyGuard key_;
};

}  // namespace heddle
