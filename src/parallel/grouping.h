#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <vector>

#include "parallel/parameter.h"

namespace heddle {

struct Grouping {
  std::size_t bucket_bytes;
  /// May be less, so that the network has work early in backward.
  std::size_t first_bucket_bytes;
  /// Modules whose parameters form a bucket, whatever their size. May be empty.
  std::function<bool(const torch::nn::Module&)> is_unit;
  /// Keeps biases and norms' weights apart from the matrices: outside of units, and in them.
  bool pools_vectors;
  bool pools_vectors_of_units;
};

/// Sorts a model's new parameters into buckets, in the order that backward usually reaches them.
std::vector<std::vector<Parameter>> group_into_buckets(std::vector<Parameter> parameters,
                                                       const torch::nn::Module& model, const Grouping& grouping);

}  // namespace heddle
