#pragma once

#include <torch/optim/optimizer.h>

#include <map>
#include <memory>
#include <string>
#include <typeinfo>
#include <vector>

#include "compat/optimizer_fields.h"
#include "optim/fused.h"

namespace heddle {

/// All that Heddle knows about one of LibTorch's own optimizers.
struct StockOptimizer {
  /// The C++ classes that make it up.
  struct Classes {
    const std::type_info* optimizer;
    /// What `setup` returns for it.
    const std::type_info* set_up;
    /// These two return nothing for an object of another class.
    OptimizerFields (*fields_of_options)(torch::optim::OptimizerOptions&);
    OptimizerFields (*fields_of_state)(torch::optim::OptimizerParamState&);
    std::unique_ptr<torch::optim::OptimizerParamState> (*make_state)();
  };

  /// As in checkpoints, and in DeepSpeed files up to case.
  const char* name;
  Classes classes;
  /// It evaluates a closure once and then updates each element on its own, so it can be sharded.
  bool elementwise = true;
  /// Its constructor makes the state, and its step fails without it.
  bool needs_state = false;
  /// Its state is fp32 for an fp16 parameter, because the second moment would underflow.
  bool widens_fp16 = false;
  /// It steps on a sparse gradient, as long as it has neither weight decay nor momentum.
  bool takes_sparse = false;
  bool (*has_fused_kernel)(c10::Device) = nullptr;
  FusedStep fused_step = nullptr;
};

/// Null unless `type` is exactly one of them, before or after `setup`. A class derived from one may step in any way.
const StockOptimizer* find_stock_optimizer(const std::type_info& type);

/// The optimizer whose options these are, or null. A user-written optimizer may use a stock one's options.
const StockOptimizer* find_stock_optimizer(const torch::optim::OptimizerOptions& options);

/// The options that are real numbers, with Adam's betas as "betas.0" and "betas.1". Empty for other options.
std::map<std::string, double> numbers_in(const torch::optim::OptimizerOptions& options);

/// The momentum, or Adam's first beta. Null if there is neither.
double* momentum_in(torch::optim::OptimizerOptions& options);

bool is_stock_elementwise(const std::type_info& type);

/// Whether a group with these options can step on a sparse gradient, and keep its state dense.
bool takes_sparse_gradients(const StockOptimizer& stock, const torch::optim::OptimizerOptions& options);

/// True for a class derived from LBFGS too.
bool is_lbfgs(const torch::optim::Optimizer& optimizer);

/// Throws a `UsageError` that says why an optimizer which is not elementwise cannot be sharded.
[[noreturn]] void refuse_to_shard(const torch::optim::Optimizer& optimizer);

/// Throws a `UsageError` if the optimizer would divide by zero on fp16 parameters.
void require_epsilon_fits_fp16(const torch::optim::Optimizer& optimizer);

/// The defined tensors in the state of an elementwise stock optimizer. Empty for any other state.
std::vector<at::Tensor*> elementwise_tensors(torch::optim::OptimizerParamState& state);

/// The dtype in which `optimizer` keeps a state tensor that now has `dtype`, for a parameter of `parameter_dtype`.
/// Whatever moves or loads state must ask here, or it may round state that is meant to be wider than its parameter.
c10::ScalarType state_dtype(const torch::optim::Optimizer& optimizer, c10::ScalarType dtype,
                            c10::ScalarType parameter_dtype);

}  // namespace heddle
