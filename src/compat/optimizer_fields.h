#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

namespace torch::optim {
struct SGDOptions;
struct SGDParamState;
struct AdamOptions;
struct AdamParamState;
struct AdamWOptions;
struct AdamWParamState;
struct AdagradOptions;
struct AdagradParamState;
struct RMSpropOptions;
struct RMSpropParamState;
struct LBFGSOptions;
struct LBFGSParamState;
}  // namespace torch::optim

namespace heddle {

/// One member of the options or the state of one of LibTorch's optimizers.
struct OptimizerField {
  /// LibTorch's name for it, which is also its name in a checkpoint.
  const char* name;
  std::variant<bool*, std::int64_t*, double*, std::tuple<double, double>*, std::optional<std::int64_t>*,
               std::optional<std::string>*, at::Tensor*, std::deque<at::Tensor>*,
               std::optional<std::vector<at::Tensor>>*>
      value;
};
using OptimizerFields = std::vector<OptimizerField>;

// All of the members. A test compares each list with what LibTorch itself serializes.
OptimizerFields fields_of(torch::optim::SGDOptions& owner);
OptimizerFields fields_of(torch::optim::SGDParamState& owner);
OptimizerFields fields_of(torch::optim::AdamOptions& owner);
OptimizerFields fields_of(torch::optim::AdamParamState& owner);
OptimizerFields fields_of(torch::optim::AdamWOptions& owner);
OptimizerFields fields_of(torch::optim::AdamWParamState& owner);
OptimizerFields fields_of(torch::optim::AdagradOptions& owner);
OptimizerFields fields_of(torch::optim::AdagradParamState& owner);
OptimizerFields fields_of(torch::optim::RMSpropOptions& owner);
OptimizerFields fields_of(torch::optim::RMSpropParamState& owner);
OptimizerFields fields_of(torch::optim::LBFGSOptions& owner);
OptimizerFields fields_of(torch::optim::LBFGSParamState& owner);

}  // namespace heddle
