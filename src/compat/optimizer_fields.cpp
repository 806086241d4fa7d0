#include "compat/optimizer_fields.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#define HEDDLE_FIELD(name) \
  OptimizerField { #name, &owner.name() }

namespace heddle {

OptimizerFields fields_of(torch::optim::SGDOptions& owner) {
  return {HEDDLE_FIELD(lr), HEDDLE_FIELD(momentum), HEDDLE_FIELD(dampening), HEDDLE_FIELD(weight_decay),
          HEDDLE_FIELD(nesterov)};
}

OptimizerFields fields_of(torch::optim::SGDParamState& owner) { return {HEDDLE_FIELD(momentum_buffer)}; }

OptimizerFields fields_of(torch::optim::AdamOptions& owner) {
  return {HEDDLE_FIELD(lr), HEDDLE_FIELD(betas), HEDDLE_FIELD(eps), HEDDLE_FIELD(weight_decay), HEDDLE_FIELD(amsgrad)};
}

OptimizerFields fields_of(torch::optim::AdamParamState& owner) {
  return {HEDDLE_FIELD(step), HEDDLE_FIELD(exp_avg), HEDDLE_FIELD(exp_avg_sq), HEDDLE_FIELD(max_exp_avg_sq)};
}

OptimizerFields fields_of(torch::optim::AdamWOptions& owner) {
  return {HEDDLE_FIELD(lr), HEDDLE_FIELD(betas), HEDDLE_FIELD(eps), HEDDLE_FIELD(weight_decay), HEDDLE_FIELD(amsgrad)};
}

OptimizerFields fields_of(torch::optim::AdamWParamState& owner) {
  return {HEDDLE_FIELD(step), HEDDLE_FIELD(exp_avg), HEDDLE_FIELD(exp_avg_sq), HEDDLE_FIELD(max_exp_avg_sq)};
}

OptimizerFields fields_of(torch::optim::AdagradOptions& owner) {
  return {HEDDLE_FIELD(lr), HEDDLE_FIELD(lr_decay), HEDDLE_FIELD(weight_decay), HEDDLE_FIELD(initial_accumulator_value),
          HEDDLE_FIELD(eps)};
}

OptimizerFields fields_of(torch::optim::AdagradParamState& owner) { return {HEDDLE_FIELD(step), HEDDLE_FIELD(sum)}; }

OptimizerFields fields_of(torch::optim::RMSpropOptions& owner) {
  return {HEDDLE_FIELD(lr),           HEDDLE_FIELD(alpha),    HEDDLE_FIELD(eps),
          HEDDLE_FIELD(weight_decay), HEDDLE_FIELD(momentum), HEDDLE_FIELD(centered)};
}

OptimizerFields fields_of(torch::optim::RMSpropParamState& owner) {
  return {HEDDLE_FIELD(step), HEDDLE_FIELD(square_avg), HEDDLE_FIELD(momentum_buffer), HEDDLE_FIELD(grad_avg)};
}

OptimizerFields fields_of(torch::optim::LBFGSOptions& owner) {
  return {HEDDLE_FIELD(lr),
          HEDDLE_FIELD(max_iter),
          HEDDLE_FIELD(max_eval),
          HEDDLE_FIELD(tolerance_grad),
          HEDDLE_FIELD(tolerance_change),
          HEDDLE_FIELD(history_size),
          HEDDLE_FIELD(line_search_fn)};
}

OptimizerFields fields_of(torch::optim::LBFGSParamState& owner) {
  return {HEDDLE_FIELD(n_iter),
          HEDDLE_FIELD(func_evals),
          HEDDLE_FIELD(t),
          HEDDLE_FIELD(prev_loss),
          HEDDLE_FIELD(d),
          HEDDLE_FIELD(H_diag),
          HEDDLE_FIELD(prev_flat_grad),
          HEDDLE_FIELD(old_dirs),
          HEDDLE_FIELD(old_stps),
          HEDDLE_FIELD(ro),
          HEDDLE_FIELD(al)};
}

}  // namespace heddle

#undef HEDDLE_FIELD
