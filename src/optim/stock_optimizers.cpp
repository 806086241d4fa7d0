#include "optim/stock_optimizers.h"

#include <heddle/error.h>
#include <heddle/optimizer.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <array>

#include "compat/operators.h"

namespace heddle {
namespace {

namespace optim = torch::optim;

template <class Stock, class Base>
OptimizerFields fields_if(Base& object) {
  auto* stock = dynamic_cast<Stock*>(&object);
  return stock != nullptr ? fields_of(*stock) : OptimizerFields();
}

template <class State>
std::unique_ptr<optim::OptimizerParamState> new_state() {
  return std::make_unique<State>();
}

template <class Stock, class Options, class State>
constexpr StockOptimizer::Classes kClasses = {&typeid(Stock), &typeid(Optimizer<Stock>), &fields_if<Options>,
                                              &fields_if<State>, &new_state<State>};

constexpr auto kStockOptimizers = std::to_array<StockOptimizer>({
    {.name = "SGD",
     .classes = kClasses<optim::SGD, optim::SGDOptions, optim::SGDParamState>,
     .takes_sparse = true,
     .has_fused_kernel = has_fused_sgd,
     .fused_step = fused_sgd_step},
    {.name = "Adam",
     .classes = kClasses<optim::Adam, optim::AdamOptions, optim::AdamParamState>,
     .widens_fp16 = true,
     .has_fused_kernel = has_fused_adam,
     .fused_step = fused_adam_step},
    {.name = "AdamW",
     .classes = kClasses<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>,
     .widens_fp16 = true,
     .has_fused_kernel = has_fused_adamw,
     .fused_step = fused_adamw_step},
    {.name = "Adagrad",
     .classes = kClasses<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>,
     .needs_state = true,
     .takes_sparse = true},
    {.name = "RMSprop", .classes = kClasses<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState>},
    {.name = "LBFGS",
     .classes = kClasses<optim::LBFGS, optim::LBFGSOptions, optim::LBFGSParamState>,
     .elementwise = false},
});

/// The fields point into `options`, so a caller that was given them as const must only read.
OptimizerFields option_fields(const StockOptimizer& stock, const optim::OptimizerOptions& options) {
  return stock.classes.fields_of_options(const_cast<optim::OptimizerOptions&>(options));
}

std::map<std::string, double*> number_fields(const optim::OptimizerOptions& options) {
  std::map<std::string, double*> numbers;
  for (const StockOptimizer& stock : kStockOptimizers) {
    for (const auto& [name, value] : option_fields(stock, options)) {
      if (auto* const* number = std::get_if<double*>(&value)) numbers[name] = *number;
      if (auto* const* pair = std::get_if<std::tuple<double, double>*>(&value)) {
        numbers[std::string(name) + ".0"] = &std::get<0>(**pair);
        numbers[std::string(name) + ".1"] = &std::get<1>(**pair);
      }
    }
  }
  return numbers;
}

}  // namespace

const StockOptimizer* find_stock_optimizer(const std::type_info& type) {
  for (const StockOptimizer& stock : kStockOptimizers) {
    if (type == *stock.classes.optimizer || type == *stock.classes.set_up) return &stock;
  }
  return nullptr;
}

const StockOptimizer* find_stock_optimizer(const optim::OptimizerOptions& options) {
  for (const StockOptimizer& stock : kStockOptimizers) {
    if (!option_fields(stock, options).empty()) return &stock;
  }
  return nullptr;
}

std::map<std::string, double> numbers_in(const optim::OptimizerOptions& options) {
  std::map<std::string, double> numbers;
  for (const auto& [name, number] : number_fields(options)) numbers[name] = *number;
  return numbers;
}

double* momentum_in(optim::OptimizerOptions& options) {
  std::map<std::string, double*> numbers = number_fields(options);
  return numbers[numbers.contains("momentum") ? "momentum" : "betas.0"];
}

bool is_stock_elementwise(const std::type_info& type) {
  const StockOptimizer* stock = find_stock_optimizer(type);
  return stock != nullptr && stock->elementwise;
}

FusedStep fused_step_for(const std::type_info& type, c10::Device device) {
  const StockOptimizer* stock = find_stock_optimizer(type);
  const bool can_fuse = stock != nullptr && stock->fused_step != nullptr && stock->has_fused_kernel(device);
  return can_fuse ? stock->fused_step : nullptr;
}

bool takes_sparse_gradients(const StockOptimizer& stock, const optim::OptimizerOptions& options) {
  std::map<std::string, double> numbers = numbers_in(options);
  return stock.takes_sparse && numbers["weight_decay"] == 0 && numbers["momentum"] == 0;
}

bool is_lbfgs(const optim::Optimizer& optimizer) { return dynamic_cast<const optim::LBFGS*>(&optimizer) != nullptr; }

void refuse_to_shard(const optim::Optimizer& optimizer) {
  throw UsageError(is_lbfgs(optimizer)
                       ? "[setup] LBFGS cannot be sharded: its direction and line search need dot products over all "
                         "parameters. Use strategy \"ddp\" without tensor parallelism."
                       : "[setup] This optimizer would see only a piece of each parameter. If it updates each element "
                         "on its own, say so with setup(optimizer, {.elementwise = true}); otherwise use strategy "
                         "\"ddp\" without tensor parallelism.");
}

void require_epsilon_fits_fp16(const optim::Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    constexpr double kSmallestFp16 = 0x1p-24;
    const std::map<std::string, double> numbers = numbers_in(group.options());
    if (numbers.contains("eps") && numbers.at("eps") < kSmallestFp16) {
      throw UsageError(
          "[setup] This optimizer's eps is 0 in fp16, so it would divide by zero. Use \"bf16-true\" or \"16-mixed\", "
          "an eps near 1e-4, or Adam or AdamW itself, whose moments Heddle keeps in fp32.");
    }
  }
}

std::vector<at::Tensor*> elementwise_tensors(optim::OptimizerParamState& state) {
  std::vector<at::Tensor*> tensors;
  for (const StockOptimizer& stock : kStockOptimizers) {
    if (!stock.elementwise) continue;
    for (const OptimizerField& field : stock.classes.fields_of_state(state)) {
      auto* const* tensor = std::get_if<at::Tensor*>(&field.value);
      if (tensor != nullptr && (*tensor)->defined()) tensors.push_back(*tensor);
    }
  }
  return tensors;
}

c10::ScalarType state_dtype(const optim::Optimizer& optimizer, c10::ScalarType dtype, c10::ScalarType parameter_dtype) {
  if (const StockOptimizer* stock = find_stock_optimizer(typeid(optimizer))) {
    return stock->widens_fp16 && parameter_dtype == at::kHalf ? at::kFloat : parameter_dtype;
  }
  // A user-written optimizer may keep wider state for 16-bit parameters on purpose.
  const bool is_16_bit = parameter_dtype == at::kHalf || parameter_dtype == at::kBFloat16;
  return is_16_bit && c10::elementSize(dtype) > 2 ? dtype : parameter_dtype;
}

}  // namespace heddle
