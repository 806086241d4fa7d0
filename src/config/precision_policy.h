#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>
#include <heddle/error.h>
#include <heddle/options.h>

#include <optional>

namespace heddle {

/// What a precision means for each kind of floating-point tensor. An empty dtype leaves it as the program made it.
struct PrecisionPolicy {
  /// Parameters, buffers, a model's inputs, and the tensors that it creates.
  std::optional<c10::ScalarType> weights = {};
  std::optional<c10::ScalarType> autocast = {};
  std::optional<c10::ScalarType> outputs = {};
  bool scales_loss = false;
};

inline PrecisionPolicy policy_of(Precision precision) {
  if (precision == "64-true") return {.weights = c10::kDouble, .outputs = c10::kDouble};
  if (precision == "16-true") return {.weights = c10::kHalf, .outputs = c10::kFloat};
  if (precision == "bf16-true") return {.weights = c10::kBFloat16, .outputs = c10::kFloat};
  if (precision == "16-mixed") return {.autocast = c10::kHalf, .outputs = c10::kFloat, .scales_loss = true};
  if (precision == "bf16-mixed") return {.autocast = c10::kBFloat16, .outputs = c10::kFloat};
  return {};
}

/// Refuses at launch what LibTorch would refuse only at the first tensor.
inline void require_precision_fits(Precision precision, c10::DeviceType device) {
  if (device == c10::DeviceType::MPS && policy_of(precision).weights == c10::kDouble) {
    throw UsageError(
        R"([launch] precision "64-true" cannot run on MPS, which has no fp64. Use "32-true", or accelerator "cpu".)");
  }
}

}  // namespace heddle
