#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <filesystem>
#include <vector>

#include "state/exported/lowering.h"

namespace heddle::exported {

/// Says, once each, where an export cannot follow `train()` and `eval()`.
class ModeWarnings {
 public:
  /// `in_evaluation` is of the graph with every module in evaluation mode.
  ModeWarnings(std::filesystem::path path, ModeFindings in_evaluation, bool is_decomposed)
      : path_(std::move(path)), in_evaluation_(std::move(in_evaluation)), is_decomposed_(is_decomposed) {}

  void warn_of_evaluation() { warn_of_left_on(in_evaluation_); }
  void warn_of_left_on(const ModeFindings& modes);
  void warn_if_unfit_for_training(const torch::nn::Module& root, const std::vector<at::Tensor>& weights);

 private:
  std::filesystem::path path_;
  ModeFindings in_evaluation_;
  bool is_decomposed_;
  std::atomic<bool> has_warned_of_left_on_ = false;
  std::atomic<bool> has_warned_of_training_ = false;
};

}  // namespace heddle::exported
