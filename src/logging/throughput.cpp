#include <ATen/ops/full.h>
#include <heddle/throughput.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "config/precision_policy.h"
#include "device/stream.h"

namespace heddle {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

/// The best rate of square products, which grow until one takes long enough to time.
double measure_peak_flops(const Fabric& fabric) {
  const PrecisionPolicy policy = policy_of(fabric.precision());
  const auto options = at::dtype(policy.autocast.value_or(policy.weights.value_or(at::kFloat))).device(fabric.device());
  double best = 0;
  double seconds = 0;
  for (std::int64_t side = 256; side <= 8192 && seconds < 0.01; side *= 2) {
    const at::Tensor matrix = at::full({side, side}, 1.0 / static_cast<double>(side), options);
    for (int run = 0; run < 3; ++run) {
      const auto start = Clock::now();
      std::ignore = matrix.mm(matrix)[0][0].item<double>();
      seconds = seconds_since(start);
      best = std::max(best, 2 * std::pow(side, 3) / seconds);
    }
  }
  return best;
}

}  // namespace

Throughput::Throughput(Fabric fabric, ThroughputOptions options) : fabric_(std::move(fabric)), options_(options) {
  for (const auto& flops : {options.flops_per_sample, options.peak_flops}) {
    if (flops && !(*flops > 0))
      throw UsageError(concat("[Throughput] A count of FLOPs must be above 0, but it is ", *flops, "."));
  }
  if (options.flops_per_sample && !options.peak_flops) options_.peak_flops = measure_peak_flops(fabric_);
  start_ = Clock::now();
}

void Throughput::add(std::int64_t samples, std::int64_t tokens) {
  if (samples < 0 || tokens < 0) throw UsageError("[Throughput] A batch cannot have fewer than 0 samples or tokens.");
  samples_ += samples;
  tokens_ += tokens;
}

Throughput::Rates Throughput::measure(CallSite site) {
  Event(fabric_.device()).synchronize();
  const auto samples = static_cast<double>(std::exchange(samples_, 0));
  const auto tokens = static_cast<double>(std::exchange(tokens_, 0));
  const std::array own = {samples, tokens, samples * options_.flops_per_sample.value_or(0),
                          options_.peak_flops.value_or(0)};
  const auto [all_samples, all_tokens, flops, peak] = fabric_.all_reduce(own, Reduce::kSum, site);
  const double seconds = fabric_.all_reduce(seconds_since(std::exchange(start_, Clock::now())), Reduce::kMax, site);
  // Tensor-parallel ranks take the same batch.
  const double per_second = fabric_.data_size() / (fabric_.world_size() * seconds);
  return {all_samples * per_second, all_tokens * per_second,
          options_.flops_per_sample ? std::optional(flops / seconds / peak) : std::nullopt};
}

}  // namespace heddle
