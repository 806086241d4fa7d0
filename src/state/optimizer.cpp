#include <c10/core/InferenceMode.h>
#include <heddle/optimizer.h>
#include <heddle/state.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <set>

#include "base/hash.h"
#include "optim/step_counts.h"
#include "state/archive.h"
#include "state/parameter_shard.h"
#include "state/serialized.h"
#include "step/sharded_step.h"

// The names below are part of the format.
#define HEDDLE_FIELD(owner, name) field(#name, (owner).name())

namespace heddle::detail {
namespace {

namespace optim = torch::optim;

template <class T, class... Any>
concept OneOf = (std::same_as<T, Any> || ...);

template <class Options>
void visit_options(Options& o, const auto& field) {
  HEDDLE_FIELD(o, lr);
  if constexpr (std::same_as<Options, optim::SGDOptions>) {
    HEDDLE_FIELD(o, momentum), HEDDLE_FIELD(o, dampening), HEDDLE_FIELD(o, weight_decay), HEDDLE_FIELD(o, nesterov);
  } else if constexpr (OneOf<Options, optim::AdamOptions, optim::AdamWOptions>) {
    HEDDLE_FIELD(o, betas), HEDDLE_FIELD(o, eps), HEDDLE_FIELD(o, weight_decay), HEDDLE_FIELD(o, amsgrad);
  } else if constexpr (std::same_as<Options, optim::AdagradOptions>) {
    HEDDLE_FIELD(o, lr_decay), HEDDLE_FIELD(o, weight_decay), HEDDLE_FIELD(o, initial_accumulator_value),
        HEDDLE_FIELD(o, eps);
  } else if constexpr (std::same_as<Options, optim::RMSpropOptions>) {
    HEDDLE_FIELD(o, alpha), HEDDLE_FIELD(o, eps), HEDDLE_FIELD(o, weight_decay), HEDDLE_FIELD(o, momentum),
        HEDDLE_FIELD(o, centered);
  } else {
    HEDDLE_FIELD(o, max_iter), HEDDLE_FIELD(o, max_eval), HEDDLE_FIELD(o, tolerance_grad);
    HEDDLE_FIELD(o, tolerance_change), HEDDLE_FIELD(o, history_size), HEDDLE_FIELD(o, line_search_fn);
  }
}

template <class State>
void visit_state(State& s, const auto& field) {
  if constexpr (std::same_as<State, optim::SGDParamState>) {
    HEDDLE_FIELD(s, momentum_buffer);
  } else if constexpr (OneOf<State, optim::AdamParamState, optim::AdamWParamState>) {
    HEDDLE_FIELD(s, step), HEDDLE_FIELD(s, exp_avg), HEDDLE_FIELD(s, exp_avg_sq), HEDDLE_FIELD(s, max_exp_avg_sq);
  } else if constexpr (std::same_as<State, optim::AdagradParamState>) {
    HEDDLE_FIELD(s, step), HEDDLE_FIELD(s, sum);
  } else if constexpr (std::same_as<State, optim::RMSpropParamState>) {
    HEDDLE_FIELD(s, step), HEDDLE_FIELD(s, square_avg), HEDDLE_FIELD(s, momentum_buffer), HEDDLE_FIELD(s, grad_avg);
  } else {
    HEDDLE_FIELD(s, n_iter), HEDDLE_FIELD(s, func_evals), HEDDLE_FIELD(s, t), HEDDLE_FIELD(s, prev_loss),
        HEDDLE_FIELD(s, d);
    HEDDLE_FIELD(s, H_diag), HEDDLE_FIELD(s, prev_flat_grad), HEDDLE_FIELD(s, old_dirs), HEDDLE_FIELD(s, old_stps);
    HEDDLE_FIELD(s, ro), HEDDLE_FIELD(s, al);
  }
}

/// One of an optimizer's parameters.
struct Slot {
  std::string name;
  /// Null if no model that is set up has it.
  Parameter* parameter;
  bool sharded;
  /// What the optimizer updates, and keeps its state under.
  at::Tensor updated;
};

/// Parameters of different models may share a name: the later ones get "#2" and so on.
std::vector<Slot> slots_of(const optim::Optimizer& optimizer, bool distinct = true) {
  std::vector<Slot> slots;
  std::set<const c10::TensorImpl*> seen;
  std::map<std::string, int> uses;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& tensor : group.params()) {
      if (!seen.insert(tensor.unsafeGetTensorImpl()).second && distinct) continue;
      Parameter* parameter = Parameter::of(tensor);
      const std::string name = parameter != nullptr ? parameter->name : std::to_string(slots.size());
      const bool sharded = parameter != nullptr && parameter->bucket->weights;
      const int use = ++uses[name];
      slots.push_back(
          {use > 1 ? concat(name, '#', use) : name, parameter, sharded, sharded ? piece_of(*parameter) : tensor});
    }
  }
  return slots;
}

void transfer_elementwise(Archive& archive, const std::string& key, const Slot& slot, at::Tensor& values,
                          bool widens_fp16) {
  c10::ScalarType dtype = values.defined() ? values.scalar_type() : slot.updated.scalar_type();
  if (!is_saving(archive)) {
    const checkpoint::StoredTensor* stored = archive.find_tensor(key);
    if (stored == nullptr) return values.reset();
    if (widens_fp16 && dtype == at::kHalf) dtype = checkpoint::scalar_type_of(*stored->dtype);
    const c10::InferenceMode ordinary_tensor(false);
    if (is_assigning(archive) && !values.defined()) values = at::zeros_like(slot.updated.detach(), dtype);
  } else if (!values.defined()) {
    return;
  }
  if (slot.parameter != nullptr) {
    archive.tensor(key, shard_of_state(*slot.parameter, values, dtype, slot.sharded));
  } else {
    archive.tensor(key, values.defined() ? checkpoint::whole_shard(values)
                                         : checkpoint::LocalShard{dtype, slot.updated.sizes().vec(), {}});
  }
}

template <class State>
void transfer_slot(Archive& archive, const std::string& key, const Slot& slot, optim::Optimizer& optimizer) {
  // LBFGS's state is not per element, and is never sharded.
  constexpr bool kElementwise = !std::same_as<State, optim::LBFGSParamState>;
  auto& states = optimizer.state();
  void* const owner = slot.updated.unsafeGetTensorImpl();
  State stand_in;
  bool exists = false;
  if (is_saving(archive)) {
    // The fused kernels do not count the steps of an empty piece.
    exists = states.count(owner) > 0 && states.at(owner) && (slot.updated.numel() > 0 || !slot.sharded);
  } else {
    visit_state(stand_in, [&](const char* name, auto& /*value*/) {
      exists = exists || archive.has_value(key + name) || archive.find_tensor(key + name) != nullptr;
    });
  }
  // What did not fit keeps the state that it has.
  if (is_assigning(archive) && exists && archive.has_misfit_under(key.substr(0, key.size() - 1))) return;
  if (is_assigning(archive) && !exists && slot.updated.numel() > 0 && !std::same_as<State, optim::AdagradParamState>)
    states.erase(owner);
  if (!exists) return;
  if (is_assigning(archive) && (!states[owner] || !kElementwise)) states[owner] = std::make_unique<State>();
  State& state = archive.mode == Archive::Mode::kCheck ? stand_in : static_cast<State&>(*states.at(owner));

  visit_state(state, [&]<class Value>(const char* name, Value& value) {
    if constexpr (!kElementwise) {
      transfer(archive, key + name, value);
    } else if constexpr (std::same_as<Value, at::Tensor>) {
      transfer_elementwise(archive, key + name, slot, value,
                           OneOf<State, optim::AdamParamState, optim::AdamWParamState>);
    } else {
      Scalar steps = value;
      if (archive.scalar(key + name, steps, /*shared=*/slot.sharded)) value = std::get<std::int64_t>(steps);
    }
  });
}

bool transfer_type(Archive& archive, const std::string& key, const std::string& type) {
  std::string saved = type;
  if (!exchange_plain(archive, key + "/type", saved)) return false;
  if (saved != type) archive.note_misfit(key, concat("the optimizer is ", saved, " in the file, and ", type, " here"));
  return saved == type;
}

template <class Stock, class Options, class State>
bool transfer_stock(Archive& archive, const std::string& key, optim::Optimizer& optimizer, const char* type) {
  if (typeid(optimizer) != typeid(Stock) && typeid(optimizer) != typeid(Optimizer<Stock>)) return false;
  if (!transfer_type(archive, key, type)) return true;
  for (std::size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    visit_options(static_cast<Options&>(optimizer.param_groups()[group].options()), [&](const char* name, auto& value) {
      transfer(archive, concat(key, "/groups/", group, '/', name), value);
    });
  }
  for (const Slot& slot : slots_of(optimizer))
    transfer_slot<State>(archive, concat(key, "/state/", slot.name, '/'), slot, optimizer);
  return true;
}

void transfer_learning_rates(Archive& archive, const std::string& key, optim::Optimizer& optimizer) {
  for (std::size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    optim::OptimizerOptions& options = optimizer.param_groups()[group].options();
    double rate = 0;
    try {
      rate = options.get_lr();
    } catch (const c10::Error&) {
      continue;  // these options have none
    }
    if (exchange_plain(archive, concat(key, "/groups/", group, "/lr"), rate) && is_assigning(archive))
      options.set_lr(rate);
  }
}

std::string layout_of(const Archive& archive, const std::vector<Slot>& slots) {
  const auto is_in_parts = [](const Slot& slot) {
    return slot.sharded || (slot.parameter != nullptr && slot.parameter->divided);
  };
  if (std::ranges::none_of(slots, is_in_parts)) return "whole parameters";
  std::uint64_t cuts = 0;
  for (const Slot& slot : slots) {
    cuts = mix(cuts, slot.updated.numel());
    if (slot.sharded) cuts = mix(cuts, slot.parameter->bucket->overlap(*slot.parameter).in_parameter);
  }
  return concat(archive.layout, " (", cuts, ")");
}

void transfer_user_written(Archive& archive, const std::string& key, optim::Optimizer& optimizer,
                           bool names_its_state) {
  if (!transfer_type(archive, key, "user-written")) return;
  const std::vector<Slot> slots = slots_of(optimizer, /*distinct=*/false);
  const bool sharded = std::ranges::any_of(slots, &Slot::sharded);
  OptimizedTensors optimized{
      {}, layout_of(archive, slots), [&](const std::string& name, std::size_t index, at::Tensor& values) {
        transfer_elementwise(archive, name, slots[index], values, /*widens_fp16=*/true);
      }};
  for (const Slot& slot : slots) optimized.listed.push_back(slot.updated);

  const auto as_in_a_step = [&](const std::function<void()>& work) {
    sharded ? with_pieces_listed(optimizer, work) : work();
  };
  const std::size_t keys_before = archive.key_count();
  transfer_serialized(
      archive, key + "/saved", [&](auto& out) { as_in_a_step([&] { optimizer.save(out); }); },
      [&](auto& in) {
        optimizer.state().clear();
        as_in_a_step([&] { optimizer.load(in); });
      },
      &optimized);
  if (is_saving(archive) && !names_its_state && archive.key_count() == keys_before + 1) {
    if (!optimizer.state().empty())
      archive.note_misfit(key, "the optimizer has state, but its save() writes nothing. Override save and load");
    archive.warnings.push_back(
        concat("The save() of \"", key, "\" writes nothing, so only its learning rates are saved."));
  }
  transfer_learning_rates(archive, key, optimizer);
}

}  // namespace

void transfer_optimizer(Archive& archive, const std::string& key, optim::Optimizer& optimizer, bool names_its_state) {
  using namespace torch::optim;  // NOLINT(google-build-using-namespace)
  settle_step_counts(optimizer);
  const auto is_accumulating = [](const Slot& slot) {
    return slot.parameter != nullptr && slot.parameter->unsynced && slot.parameter->tensor.grad().defined();
  };
  if (is_saving(archive) && std::ranges::any_of(slots_of(optimizer), is_accumulating)) {
    archive.warnings.push_back(
        concat("\"", key, "\" is saved in the middle of accumulating gradients, which a checkpoint does not hold."));
  }
  if (!transfer_stock<SGD, SGDOptions, SGDParamState>(archive, key, optimizer, "SGD") &&
      !transfer_stock<Adam, AdamOptions, AdamParamState>(archive, key, optimizer, "Adam") &&
      !transfer_stock<AdamW, AdamWOptions, AdamWParamState>(archive, key, optimizer, "AdamW") &&
      !transfer_stock<Adagrad, AdagradOptions, AdagradParamState>(archive, key, optimizer, "Adagrad") &&
      !transfer_stock<RMSprop, RMSpropOptions, RMSpropParamState>(archive, key, optimizer, "RMSprop") &&
      !transfer_stock<LBFGS, LBFGSOptions, LBFGSParamState>(archive, key, optimizer, "LBFGS")) {
    transfer_user_written(archive, key, optimizer, names_its_state);
  }
}

}  // namespace heddle::detail
