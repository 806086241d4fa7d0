#include "step/sharded_step.h"

#include <c10/util/ScopeExit.h>
#include <heddle/error.h>

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "base/text.h"
#include "compat/tensor.h"
#include "optim/stock_optimizers.h"

namespace heddle {
namespace {

thread_local const torch::optim::Optimizer* listing_pieces = nullptr;

/// In an order that is the same on every rank.
std::vector<Bucket*> buckets_to_update(const OptimizedSet& parameters) {
  std::vector<Bucket*> buckets;
  std::unordered_set<const Bucket*> seen;
  for (const auto& parameter : parameters.parameters()) {
    if (parameter->tensor.grad().defined() && seen.insert(parameter->bucket).second)
      buckets.push_back(parameter->bucket);
  }
  return buckets;
}

}  // namespace

const at::Tensor& piece_of(Parameter& parameter) {
  if (!parameter.piece.defined()) {
    parameter.piece = parameter.bucket->piece(parameter.bucket->weights->master(), parameter);
  }
  return parameter.piece;
}

void with_pieces_listed(torch::optim::Optimizer& optimizer, const std::function<void()>& work) {
  std::vector<std::vector<at::Tensor>> listed;
  const auto restore = c10::make_scope_exit([&, outer = std::exchange(listing_pieces, &optimizer)] {
    for (std::size_t i = 0; i < listed.size(); ++i) optimizer.param_groups()[i].params() = std::move(listed[i]);
    listing_pieces = outer;
  });
  for (auto& group : optimizer.param_groups()) {
    listed.push_back(group.params());
    for (at::Tensor& tensor : group.params()) tensor = piece_of(*Parameter::of(tensor));
  }
  work();
}

bool lists_pieces(const torch::optim::Optimizer& optimizer) { return listing_pieces == &optimizer; }

void adopt_existing_state(torch::optim::Optimizer& optimizer, const DataParallel& models) {
  auto& states = optimizer.state();
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& tensor : group.params()) {
      const auto entry = states.find(identity_of(tensor));
      if (entry == states.end()) continue;
      Parameter& parameter = *Parameter::of(tensor);
      const std::vector<at::Tensor*> values = elementwise_tensors(*entry->second);
      if (parameter.divided &&
          std::ranges::any_of(values, [&](at::Tensor* v) { return v->sizes() != tensor.sizes(); })) {
        throw UsageError(
            "[setup] This optimizer has state for a layer that setup has since divided. Build it after setup(model).");
      }
      const auto dtype_of = [&](const at::Tensor* value) {
        return state_dtype(optimizer, value->scalar_type(), tensor.scalar_type());
      };
      if (!models.sharding().shards_optimizer()) {
        for (at::Tensor* value : values) *value = value->to(tensor.device(), dtype_of(value));
        continue;
      }
      if (values.empty()) {
        throw UsageError(concat("[setup] The optimizer already has state for \"", parameter.name,
                                "\", which Heddle cannot ",
                                "shard. Make it in the first step, shaped like the parameter that the step is given."));
      }
      const at::Tensor& piece = piece_of(parameter);
      for (at::Tensor* value : values)
        *value = parameter.bucket->own_part(*value, parameter).to(piece.device(), dtype_of(value), false, true);
      auto state = std::move(entry->second);
      states.erase(entry);
      states[identity_of(piece)] = std::move(state);
    }
  }
}

namespace {

void update_pieces(torch::optim::Optimizer& optimizer, const OptimizedSet& parameters,
                   const std::function<void()>& update) {
  const auto drop_gradients = c10::make_scope_exit([&] {
    for (const auto& parameter : parameters.parameters()) piece_of(*parameter).mutable_grad().reset();
  });
  for (const auto& parameter : parameters.parameters()) {
    const at::Tensor& piece = piece_of(*parameter);
    if (!parameter->tensor.grad().defined()) continue;
    piece.mutable_grad() = parameter->bucket->gradients->own_part(*parameter).to(piece.device());
    bump_version(parameter->tensor);
  }
  with_pieces_listed(optimizer, update);
}

}  // namespace

void step_on_shards(torch::optim::Optimizer& optimizer, const OptimizedSet& parameters,
                    const std::function<void()>& update) {
  const at::NoGradGuard no_grad;
  const std::vector<Bucket*> buckets = buckets_to_update(parameters);
  const Mesh& mesh = parameters.models().mesh();
  const Call call{"optimizer.step on " + std::to_string(buckets.size()) + " buckets"};
  // Under fsdp this also keeps a rank from changing its shard while another still gathers the old weights.
  parameters.models().sharding().shards_parameters() ? mesh.scheduler->agree_on_step(call) : mesh.shard->agree(call);

  std::exception_ptr failure;
  try {
    for (const Bucket* bucket : buckets) bucket->weights->begin_step();
    update_pieces(optimizer, parameters, update);
  } catch (...) {
    failure = std::current_exception();
  }
  for (const auto message : cut_into_messages(buckets, kDeviceMessageBytes, std::mem_fn(&Bucket::load))) {
    std::vector<Parcel> parcels;
    for (const Bucket* bucket : message) {
      if (auto parcel = bucket->weights->end_step(/*updated=*/!failure)) parcels.push_back(std::move(*parcel));
    }
    mesh.shard->all_gather(parcels);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace heddle
