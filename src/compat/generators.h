#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <cstdint>
#include <optional>

#include "compat/dispatch_keys.h"
#include "compat/thread_slot.h"

namespace heddle {

/// It draws what the default one would after `torch::manual_seed(seed)`.
inline at::Generator make_cpu_generator(std::uint64_t seed) { return at::detail::createCPUGenerator(seed); }

/// What the calling thread draws from on `device`, outside a dataset: that of its `GeneratorScope`, or else the one
/// that `torch::manual_seed` seeds.
at::Generator default_generator(c10::Device device = c10::kCPU);

/// Makes a CPU generator the calling thread's default while it lives, as a rank that is a thread needs. An undefined
/// one changes nothing. Accelerators have operators that take no generator, so theirs cannot be replaced.
class GeneratorScope {
 public:
  explicit GeneratorScope(const at::Generator& generator);

  /// Null outside any scope.
  static const at::Generator* current() { return Held::current(); }

 private:
  using Held = ThreadSlot<Slot::kGenerator, at::Generator>;

  std::optional<Held> held_;
  std::optional<ThreadKeyGuard> key_;
};

/// Gives LibTorch's CPU random draws on this thread a generator of their own, for the scope's lifetime. Without it a
/// dataset's augmentation would race with dropout for the default one.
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
