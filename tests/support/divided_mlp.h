#pragma once

#include <heddle/heddle.h>
#include <torch/torch.h>

namespace heddle::testing {

/// A 6-9-7-3 network whose first two layers tensor parallelism divides. Until it is set up, it is a plain one.
inline torch::nn::Sequential make_divided_mlp(std::uint64_t seed) {
  torch::manual_seed(seed);
  torch::nn::Sequential model;
  model->push_back(heddle::nn::ColumnParallelLinear(6, 9));
  model->push_back(torch::nn::Tanh());
  model->push_back(heddle::nn::RowParallelLinear(9, 7));
  model->push_back(torch::nn::Tanh());
  model->push_back(torch::nn::Linear(7, 3));
  return model;
}

}  // namespace heddle::testing
