#include <heddle/running_mean.h>

#include <cmath>
#include <limits>

#include "base/text.h"
#include "graph/recorder.h"
#include "graph/text.h"

namespace heddle {
namespace {

/// False for a weight of 0, whose values count for nothing: an empty batch's mean is NaN.
bool counts(double weight) {
  if (!std::isfinite(weight) || weight < 0)
    throw UsageError(concat("[RunningMean] A weight must be finite and not negative, but it is ", weight, "."));
  return weight > 0;
}

}  // namespace

void RunningMean::add(const torch::Tensor& values, double weight) {
  if (!values.defined() || values.is_complex()) throw UsageError("[RunningMean] The tensor is undefined or complex.");
  if (!counts(weight)) return;
  if (graph::Recorder* recorder = graph::Recorder::active()) {
    recorder->depend_on(lifetime_.watch());
    const auto run = [this, weight](graph::Invocation& call) { add(call.arguments[0], weight); };
    recorder->call({"RunningMean.add with weight " + graph::text_of_number(weight), run}, {values});
    return;
  }
  const torch::Tensor sum = values.detach().sum(values.is_mps() ? at::kFloat : at::kDouble);  // MPS has no fp64
  if (sum.is_cpu()) {
    sum_.value += weight * sum.item<double>();
  } else {
    sum_on_device_ = sum_on_device_.defined() ? sum_on_device_.add(sum, weight) : sum * weight;
  }
  weight_.value += weight * static_cast<double>(values.numel());
}

void RunningMean::add(double value, double weight) {
  refuse_if_recorded("adds a number to a RunningMean");
  if (!counts(weight)) return;
  sum_.value += weight * value;
  weight_.value += weight;
}

double RunningMean::value(CallSite site) const {
  const double own = sum_.value + (sum_on_device_.defined() ? sum_on_device_.item<double>() : 0);
  const auto [sum, weight] = fabric_.all_reduce(std::pair(own, weight_.value), Reduce::kSum, site);
  return weight > 0 ? sum / weight : std::numeric_limits<double>::quiet_NaN();
}

void RunningMean::reset() { *this = RunningMean(fabric_); }

State RunningMean::state() {
  if (sum_on_device_.defined()) sum_.value += std::exchange(sum_on_device_, {}).item<double>();
  return {{"sum", sum_}, {"weight", weight_}};
}

}  // namespace heddle
