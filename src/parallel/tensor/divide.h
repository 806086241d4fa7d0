#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "comm/group.h"
#include "compat/tensor.h"
#include "parallel/parameter.h"

namespace heddle {

using Divisions = std::unordered_map<TensorId, Division>;

/// Cuts the parameters of a model's tensor-parallel layers down to this rank's part, and returns those parameters.
Divisions divide_layers(torch::nn::Module& model, const std::shared_ptr<Group>& group);

/// While it lives, a model's divided layers are whole and plain again. Collective.
class JoinedLayers {
 public:
  explicit JoinedLayers(const torch::nn::Module& model);
  ~JoinedLayers();
  JoinedLayers(const JoinedLayers&) = delete;
  JoinedLayers& operator=(const JoinedLayers&) = delete;

  /// Copies this rank's part of the whole values to where they are kept.
  void keep_changes() const;

 private:
  struct Part {
    at::Tensor parameter;
    at::Tensor own_data;
    std::int64_t dim;
    std::int64_t start;
  };

  void divide_again() noexcept;

  std::vector<Part> parts_;
  std::vector<std::pair<std::shared_ptr<Group>*, std::shared_ptr<Group>>> groups_;  // a layer's member, and its value
};

}  // namespace heddle
