#include <c10/core/InferenceMode.h>
#include <heddle/optimizer.h>
#include <heddle/state.h>

#include <algorithm>
#include <set>

#include "base/hash.h"
#include "compat/tensor.h"
#include "optim/step_counts.h"
#include "optim/stock_optimizers.h"
#include "state/archive.h"
#include "state/parameter_shard.h"
#include "state/serialized.h"
#include "step/sharded_step.h"

namespace heddle::detail {
namespace {

namespace optim = torch::optim;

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
  std::set<TensorId> seen;
  std::map<std::string, int> uses;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& tensor : group.params()) {
      if (!seen.insert(identity_of(tensor)).second && distinct) continue;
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

/// One state tensor that is shaped like its parameter, and so is sharded like it.
void transfer_elementwise(Archive& archive, const std::string& key, const optim::Optimizer& optimizer, const Slot& slot,
                          at::Tensor& values) {
  if (is_saving(archive) && !values.defined()) return;
  c10::ScalarType dtype = values.defined() ? values.scalar_type() : slot.updated.scalar_type();
  if (!is_saving(archive)) {
    const checkpoint::StoredTensor* stored = archive.find_tensor(key);
    if (stored == nullptr) return values.reset();
    dtype = state_dtype(optimizer, checkpoint::scalar_type_of(*stored->dtype), slot.updated.scalar_type());
    const c10::InferenceMode ordinary_tensor(false);
    if (is_assigning(archive) && (!values.defined() || values.scalar_type() != dtype))
      values = at::zeros_like(slot.updated.detach(), dtype);
  }
  if (slot.parameter != nullptr) {
    archive.tensor(key, shard_of_state(*slot.parameter, values, dtype, slot.sharded));
  } else {
    archive.tensor(key, values.defined() ? checkpoint::whole_shard(values)
                                         : checkpoint::LocalShard{dtype, slot.updated.sizes().vec(), {}});
  }
}

void transfer_field(Archive& archive, const std::string& prefix, const OptimizerField& field) {
  std::visit([&](auto* value) { transfer(archive, prefix + field.name, *value); }, field.value);
}

void transfer_slot(Archive& archive, const std::string& key, const Slot& slot, optim::Optimizer& optimizer,
                   const StockOptimizer& stock) {
  auto& states = optimizer.state();
  void* const owner = identity_of(slot.updated);
  const auto scratch = stock.classes.make_state();  // what a load checks against, so that it changes nothing yet
  const auto is_stored = [&](const OptimizerField& field) {
    return archive.has_value(key + field.name) || archive.find_tensor(key + field.name) != nullptr;
  };
  // The fused kernels do not count the steps of an empty piece, so its state is not saved.
  const bool exists = is_saving(archive)
                          ? states.count(owner) > 0 && states.at(owner) && (slot.updated.numel() > 0 || !slot.sharded)
                          : std::ranges::any_of(stock.classes.fields_of_state(*scratch), is_stored);
  // A parameter whose stored state does not fit keeps the state that it has.
  if (is_assigning(archive) && exists && archive.has_misfit_under(key.substr(0, key.size() - 1))) return;
  if (is_assigning(archive) && !exists && slot.updated.numel() > 0 && !stock.needs_state) states.erase(owner);
  if (!exists) return;
  if (is_assigning(archive) && (!states[owner] || !stock.elementwise)) states[owner] = stock.classes.make_state();
  optim::OptimizerParamState& state = archive.mode == Archive::Mode::kCheck ? *scratch : *states.at(owner);

  for (const OptimizerField& field : stock.classes.fields_of_state(state)) {
    if (!stock.elementwise) {
      transfer_field(archive, key, field);
    } else if (auto* const* tensor = std::get_if<at::Tensor*>(&field.value)) {
      transfer_elementwise(archive, key + field.name, optimizer, slot, **tensor);
    } else {
      std::int64_t& count = *std::get<std::int64_t*>(field.value);
      Scalar steps = count;
      if (archive.scalar(key + field.name, steps, /*shared=*/slot.sharded)) count = std::get<std::int64_t>(steps);
    }
  }
}

bool transfer_type(Archive& archive, const std::string& key, const std::string& type) {
  std::string saved = type;
  if (!exchange_plain(archive, key + "/type", saved)) return false;
  if (saved != type) archive.note_misfit(key, concat("the optimizer is ", saved, " in the file, and ", type, " here"));
  return saved == type;
}

void transfer_stock(Archive& archive, const std::string& key, optim::Optimizer& optimizer,
                    const StockOptimizer& stock) {
  if (!transfer_type(archive, key, stock.name)) return;
  for (std::size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    const std::string prefix = concat(key, "/groups/", group, '/');
    const OptimizerFields fields = stock.classes.fields_of_options(optimizer.param_groups()[group].options());
    if (fields.empty()) archive.note_misfit(key, concat("group ", group, " has another optimizer's options"));
    for (const OptimizerField& field : fields) transfer_field(archive, prefix, field);
  }
  for (const Slot& slot : slots_of(optimizer))
    transfer_slot(archive, concat(key, "/state/", slot.name, '/'), slot, optimizer, stock);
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
        transfer_elementwise(archive, name, optimizer, slots[index], values);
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

/// A loop that adds a group as it goes, as gradual unfreezing does, must have the same groups again when it resumes.
void compare_group_counts(Archive& archive, const std::string& key, const optim::Optimizer& optimizer) {
  std::size_t saved = 0;
  while (archive.has_value(concat(key, "/groups/", saved, "/lr"))) ++saved;
  const std::size_t own = optimizer.param_groups().size();
  if (saved == 0 || saved == own) return;
  const std::string counts =
      concat("The number of parameter groups of \"", key, "\" is ", saved, " in the file, and ", own, " here. ");
  if (saved < own) {
    archive.remedy = counts + "Load first, and call add_param_group afterwards.";
    return;
  }
  archive.remedy = counts + "Add the groups first: call add_param_group as the run that saved did, and then load.";
  if (is_assigning(archive))
    archive.warnings.push_back(counts +
                               "The others' state is not loaded. To keep it, call add_param_group before load.");
}

}  // namespace

void transfer_optimizer(Archive& archive, const std::string& key, optim::Optimizer& optimizer, bool names_its_state) {
  settle_step_counts(optimizer);
  compare_group_counts(archive, key, optimizer);
  const auto is_accumulating = [](const Slot& slot) {
    return slot.parameter != nullptr && slot.parameter->unsynced && slot.parameter->tensor.grad().defined();
  };
  if (is_saving(archive) && std::ranges::any_of(slots_of(optimizer), is_accumulating)) {
    archive.warnings.push_back(
        concat("\"", key, "\" is saved in the middle of accumulating gradients, which a checkpoint does not hold."));
  }
  if (const StockOptimizer* stock = find_stock_optimizer(typeid(optimizer))) {
    transfer_stock(archive, key, optimizer, *stock);
  } else {
    transfer_user_written(archive, key, optimizer, names_its_state);
  }
}

}  // namespace heddle::detail
