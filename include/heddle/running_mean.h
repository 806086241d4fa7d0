#pragma once

#include <heddle/detail/lifetime.h>
#include <heddle/fabric.h>

#include <utility>

namespace heddle {

/// The weighted mean of all that the ranks have added, however unequal their shares. It can be part of a `State`.
class RunningMean {
 public:
  explicit RunningMean(Fabric fabric) : fabric_(std::move(fabric)) {}

  /// Adds every element, each with this weight: a batch's mean loss weighs its number of samples. It does not wait for
  /// the device.
  void add(const torch::Tensor& values, double weight = 1);
  void add(double value, double weight = 1);

  /// NaN if nothing has been added. Collective.
  [[nodiscard]] double value(CallSite site = CallSite::current()) const;
  /// Forgets what this rank has added.
  void reset();

  /// This rank's sums. A load on another number of ranks keeps the mean.
  [[nodiscard]] State state();

 private:
  Fabric fabric_;
  torch::Tensor sum_on_device_;
  detail::PartialSum sum_;
  detail::PartialSum weight_;
  detail::Lifetime lifetime_;
};

}  // namespace heddle
