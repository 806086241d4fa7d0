#pragma once

#include <algorithm>
#include <string>

#include "support/expect.h"

namespace heddle::testing {

/// For `ScopedVariables`. A job that is launched with it has plans that give the function's results to the bit.
inline const std::string kNoRoundingPasses = "HEDDLE_TUNE_OFF=channels_last,sibling_products,direct_kernels,fusion";

/// Like `all_near`, with a tolerance that is a share of each expected tensor's largest value, or of 1.
inline ::testing::AssertionResult all_within(const std::vector<torch::Tensor>& actual,
                                             const std::vector<torch::Tensor>& expected, double share) {
  if (actual.empty() || actual.size() != expected.size()) return ::testing::AssertionFailure() << "the counts differ";
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double size = std::max(expected[i].detach().cpu().to(torch::kDouble).abs().max().item<double>(), 1.0);
    if (auto result = near(actual[i], expected[i], share * size); !result) return result << " (tensor " << i << ")";
    if (actual[i].dtype() != expected[i].dtype()) return ::testing::AssertionFailure() << "tensor " << i << "'s dtype";
  }
  return ::testing::AssertionSuccess();
}

}  // namespace heddle::testing
