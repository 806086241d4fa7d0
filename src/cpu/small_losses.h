#pragma once

#include <cstdint>

/// Cross-entropy on one thread, for matrices so small that starting others takes longer than the work.
namespace heddle {

/// Contiguous, with a row for each sample and a column for each class.
struct Scores {
  static constexpr std::int64_t kMostElements = 2048;

  std::int64_t rows;
  std::int64_t columns;
};

void log_softmax(Scores shape, const float* input, float* output);
void log_softmax_backward(Scores shape, const float* of_output, const float* output, float* of_input);

/// The negative log-likelihood without class weights, summed or averaged.
struct LikelihoodLoss {
  Scores shape;
  std::int64_t ignored_class;
  bool is_mean;

  /// `count` gets the number of samples that are not ignored. Both throw as LibTorch does if a class does not exist.
  void forward(const float* input, const std::int64_t* classes, float& loss, float& count) const;
  void backward(float of_loss, const std::int64_t* classes, float count, float* of_input) const;
};

}  // namespace heddle
