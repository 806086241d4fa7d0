#pragma once

#include <c10/core/Device.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <vector>

namespace heddle {

/// `kCommunication` keeps the loop waiting. `kOverlapped` runs on another thread, and takes none of the loop's time.
enum class Phase : std::uint8_t { kOther, kData, kForward, kBackward, kCommunication, kOptimizer, kOverlapped };
inline constexpr std::size_t kPhases = 7;

/// Where one rank's time goes. Thread-safe, because an accelerator's backward pass runs on another thread.
///
/// Each phase begins and ends by waiting for the device, so that kernels count where they were launched.
class Timeline {
 public:
  /// In microseconds since `restart`.
  struct Span {
    Phase phase;
    double begin;
    double end;
  };
  struct Recording {
    /// Microseconds in each phase, less the phases within it.
    std::array<double, kPhases> totals = {};
    std::vector<Span> spans;
    double now = 0;
  };

  explicit Timeline(c10::Device device) : device_(device) {}

  void restart();
  /// What has been recorded since the last call.
  Recording take();

 private:
  friend class TimedPhase;

  [[nodiscard]] double now() const;
  /// Returns the phase that ends.
  Phase turn_to(Phase next);
  void wait_for_device() const noexcept;

  std::mutex mutex_;
  c10::Device device_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  Phase current_ = Phase::kOther;
  double since_ = 0;
  Recording recorded_;
};

/// Counts its lifetime as `phase`, unless `timeline` is null.
class TimedPhase {
 public:
  TimedPhase(Timeline* timeline, Phase phase);
  ~TimedPhase();
  TimedPhase(const TimedPhase&) = delete;
  TimedPhase& operator=(const TimedPhase&) = delete;

 private:
  Timeline* timeline_;
  Phase phase_;
  Phase outer_ = Phase::kOther;
  double begin_ = 0;
};

}  // namespace heddle
