#pragma once

#include <heddle/fabric.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>

namespace heddle {

/// Runs `work`, and returns the floating-point operations of its matrix products, convolutions, attention and
/// recurrent layers on this rank, forward and backward. Use it from one thread at a time.
[[nodiscard]] double count_flops(const std::function<void()>& work);

struct ThroughputOptions {
  /// Of forward and backward together, on one rank. Needed for `flop_utilization` alone.
  std::optional<double> flops_per_sample = {};
  /// Of one rank's device, or its share of one, per second. Unset: what a large matrix product reaches there, at the
  /// job's precision.
  std::optional<double> peak_flops = {};
};

/// How fast the whole job takes in data.
class Throughput {
 public:
  struct Rates {
    double samples_per_second;
    double tokens_per_second;
    /// The model's arithmetic as a share of all the devices' peak.
    std::optional<double> flop_utilization;
  };

  /// Starts the clock.
  explicit Throughput(Fabric fabric, ThroughputOptions options = {});

  /// Counts a batch of this rank's.
  void add(std::int64_t samples, std::int64_t tokens = 0);

  /// The rates since the last call. Collective, and waits for the device.
  [[nodiscard]] Rates measure(CallSite site = CallSite::current());

 private:
  Fabric fabric_;
  ThroughputOptions options_;
  std::chrono::steady_clock::time_point start_;
  std::int64_t samples_ = 0;
  std::int64_t tokens_ = 0;
};

}  // namespace heddle
