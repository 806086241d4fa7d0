#pragma once

#include <cstdint>

namespace heddle {

/// The speed-ups that `Options::tune` allows. Each holds for the whole process.
enum class Tuning : std::uint8_t {
  kThreads,
  kAllocator,
  kProducts,
  kConvolution,
  kBatchNorm,
  kAttention,
  kAdam,
  kMaxPool,
  // The passes over a compiled function's plan.
  kChannelsLast,
  kSiblingProducts,
  kDirectKernels,
  kWinograd,
  kFusion,
  kIntoBuckets,
  kInPlace,
  kArena,
  kDeviceGraphs,
};

class Tunings {
 public:
  /// Those that `HEDDLE_TUNE_OFF` does not name, and that pay on this CPU. Throws if it names an unknown one.
  static Tunings suited_to_this_host();

  explicit Tunings(std::uint32_t bits = 0) : bits_(bits) {}
  [[nodiscard]] std::uint32_t bits() const { return bits_; }
  [[nodiscard]] bool has(Tuning tuning) const { return (bits_ & bit_of(tuning)) != 0; }
  void remove(Tuning tuning) { bits_ &= ~bit_of(tuning); }

 private:
  static std::uint32_t bit_of(Tuning tuning) { return 1U << static_cast<unsigned>(tuning); }

  std::uint32_t bits_;
};

/// From now on, operators on CPU tensors take these tunings' kernels, and no others.
void use_kernels_of(Tunings tunings);
Tunings tunings_in_use();
bool is_in_use(Tuning tuning);

}  // namespace heddle
