#include "parallel/reduction.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <limits>

#include "base/hash.h"
#include "compat/autograd_graph.h"
#include "parallel/sparse_gradients.h"

namespace heddle {
namespace {

constexpr std::int64_t kNobody = std::numeric_limits<std::int64_t>::max();

enum Fact : std::uint8_t { kFlags, kHasGraph, kNonFiniteOn, kNextTransfers, kReplicaCheck };
/// A gradient is old if the ranks have already averaged it.
enum SparseFlag : std::uint8_t { kNotSparse, kOldSparse, kNewSparse };

std::uint64_t fingerprint_of(std::span<const std::int32_t> numbers) {
  return fingerprint({reinterpret_cast<const char*>(numbers.data()), numbers.size_bytes()});
}

std::span<std::int32_t> elements_of(const at::Tensor& numbers) {
  return {numbers.data_ptr<std::int32_t>(), static_cast<std::size_t>(numbers.numel())};
}

/// Whether its bucket leaves without waiting for it.
bool skips(const Parameter& parameter) {
  return parameter.expects_sparse_gradient && parameter.bucket->gradients->leaves_sparse_gradients();
}

/// Parcels whose own part is a tensor of its own are sharded.
void average_parcels(Group& data, Group& shard, Group& replica, std::span<const Parcel> parcels) {
  const bool is_sharded = !parcels.front().own.is_same(parcels.front().all);
  if (is_sharded) shard.average_gradients(parcels);
  std::vector<at::Tensor> own(parcels.size());
  std::ranges::transform(parcels, own.begin(), &Parcel::own);
  (is_sharded ? replica : data).average_gradients(own);
}

}  // namespace

std::vector<const Parameter*> parameters_in_backward_order(const at::Tensor& loss) {
  std::vector<GraphLeaf> leaves = leaves_of(loss);
  std::ranges::sort(leaves, std::greater(), &GraphLeaf::first_use);
  std::vector<const Parameter*> parameters;
  for (const GraphLeaf& leaf : leaves) {
    if (const Parameter* parameter = Parameter::of(leaf.tensor)) parameters.push_back(parameter);
  }
  return parameters;
}

Reduction::Reduction(const Mesh& mesh, std::span<const std::shared_ptr<Bucket>> buckets, const Call& call, Pace pace)
    : mesh_(mesh), data_(*mesh.data), scheduler_(*mesh.scheduler), pace_(pace) {
  std::size_t bytes = 0;
  std::size_t parameters = 0;
  slots_.reserve(buckets.size());
  for (const auto& bucket : buckets) {
    bucket->slot = slots_.size();
    bucket->gradients->begin();
    slots_.push_back({bucket});
    parameters += bucket->parameters().size();
    bytes += bucket->bytes();
  }
  call_ = {call.what + " over " + std::to_string(parameters) + " parameters of " + std::to_string(bytes) + " bytes",
           call.site};
}

void Reduction::start(c10::function_ref<std::vector<const Parameter*>()> due) {
  if (pace_ == Pace::kAtTheEnd) return;
  // A bucket's turn is when its last gradient is due here; 0 if this rank has nothing for it.
  const at::Tensor turns = at::zeros({static_cast<std::int64_t>(slots_.size())}, at::kInt);
  std::int32_t turn = 0;
  for (const Parameter* parameter : due()) {
    if (skips(*parameter)) continue;
    const std::size_t slot = parameter->bucket->slot;
    if (slot >= slots_.size() || slots_[slot].bucket.get() != parameter->bucket) continue;  // another job's
    ++slots_[slot].awaited;
    elements_of(turns)[slot] = ++turn;
  }
  for (Slot& slot : slots_) {
    if (slot.awaited > 0) continue;
    slot.bucket->take_all_gradients();
    slot.sealed = slot.sendable = true;
  }
  scheduler_.queue().post([this, turns] { agree_on_order(turns); });
}

void Reduction::agree_on_order(const at::Tensor& turns) {
  const auto turn = elements_of(turns);
  if (!scheduler_.agree_on_backward(call_, fingerprint_of(turn))) data_.all_reduce(turns, Reduce::kMax);
  for (Slot& slot : slots_) {
    if (turn[slot.bucket->slot] > 0) order_.push_back(&slot);
  }
  std::ranges::stable_sort(order_, {}, [&](const Slot* slot) { return turn[slot->bucket->slot]; });
  // The first bucket goes alone, so that the network has work early.
  messages_ = cut_into_messages(order_, kDeviceMessageBytes, [&](const Slot* slot) {
    return slot == order_.front() ? Load{slot->bucket->bytes(), std::nullopt} : slot->bucket->load();
  });
  scheduler_.open_buckets(messages_.size(),
                          [this](std::size_t position, bool ready) { send(messages_[position], ready); });
  send_in_order();
}

void Reduction::send(Message message, bool ready) {
  std::vector<Parcel> parcels;
  for (const Slot* slot : message) {
    GradientStore& store = *slot->bucket->gradients;
    parcels.push_back(ready ? store.pack() : store.packer_of_zeros()());
  }
  average_parcels(*mesh_.data, *mesh_.shard, *mesh_.replica, parcels);
  for (std::size_t i = 0; i < message.size(); ++i) {
    GradientStore& store = *message[i]->bucket->gradients;
    ready ? store.unpack(parcels[i]) : store.add_average(parcels[i].own);
    message[i]->sent = message[i]->sent || ready;
  }
}

void Reduction::on_gradient(Parameter& parameter) {
  Slot& slot = slots_[parameter.bucket->slot];
  if (slot.sealed) {  // a nested backward pass, which the graph did not show: it stays in .grad() until the end
    slot.grew_after_sealing = slot.grew_after_sealing || !slot.bucket->has_sparse_gradient(parameter);
    return;
  }
  slot.bucket->take_gradient(parameter);
  std::erase(slot.placed, &parameter);
  if (pace_ != Pace::kAtTheEnd && !skips(parameter) && --slot.awaited <= 0 && slot.placed.empty()) seal(slot);
}

at::Tensor Reduction::place_for_gradient(const Parameter& parameter) {
  Slot& slot = slots_[parameter.bucket->slot];
  if (slot.sealed || skips(parameter) || parameter.tensor.grad().defined()) return {};
  if (pace_ != Pace::kAtTheEnd) slot.placed.push_back(&parameter);
  return slot.bucket->gradients->free_place(parameter);
}

void Reduction::seal(Slot& slot) {
  slot.bucket->take_all_gradients();
  slot.sealed = true;
  if (pace_ == Pace::kOneAtATime && last_ticket_ > 0) {
    scheduler_.queue().wait_for(last_ticket_);
    for (; released_ < sent_by_last_ticket_; ++released_) {
      for (const Slot* sent : messages_[released_]) sent->bucket->gradients->release_input();
    }
  }
  last_ticket_ = scheduler_.queue().post([this, &slot] {
    slot.sendable = true;
    send_in_order();
    sent_by_last_ticket_ = scheduler_.buckets_sent();
  });
}

void Reduction::send_in_order() {
  while (sendable_ < messages_.size() && std::ranges::all_of(messages_[sendable_], &Slot::sendable)) ++sendable_;
  scheduler_.send_buckets(sendable_);
}

std::vector<std::int32_t> Reduction::own_flags() const {
  std::vector<std::int32_t> flags;
  for (const Slot& slot : slots_) {
    flags.push_back(slot.grew_after_sealing ? 1 : 0);
    for (const Parameter& parameter : slot.bucket->parameters())
      flags.push_back(slot.bucket->gradients->has_gradient(parameter) ? 1 : 0);
    for (const Parameter& parameter : slot.bucket->parameters()) {
      const SparseFlag age = parameter.unsynced ? kNewSparse : kOldSparse;
      flags.push_back(slot.bucket->has_sparse_gradient(parameter) ? age : kNotSparse);
    }
  }
  return flags;
}

BackwardFacts Reduction::finish(const BackwardFacts& own) {
  scheduler_.queue().drain();
  for (Slot& slot : slots_) {
    if (!slot.sendable || slot.grew_after_sealing) slot.bucket->take_all_gradients();
    slot.sendable = true;
  }
  if (pace_ != Pace::kAtTheEnd) send_in_order();

  std::vector<std::int32_t> flags = own_flags();
  Facts facts{};
  facts[kFlags] = static_cast<std::int64_t>(fingerprint_of(flags));
  facts[kHasGraph] = own.has_graph ? 1 : 0;
  facts[kNonFiniteOn] = own.non_finite_on ? *own.non_finite_on : kNobody;
  facts[kNextTransfers] = static_cast<std::int64_t>(own.next_transfers.value_or(0));
  facts[kReplicaCheck] = own.replica_check;
  BackwardFacts all = own;
  bool same_flags = true;
  for (const Facts& theirs : scheduler_.end_backward(end_call(), facts, facts[kFlags])) {
    same_flags = same_flags && theirs[kFlags] == facts[kFlags];
    all.has_graph = all.has_graph || theirs[kHasGraph] != 0;
    if (theirs[kNonFiniteOn] < (all.non_finite_on ? *all.non_finite_on : kNobody))
      all.non_finite_on = static_cast<int>(theirs[kNonFiniteOn]);
    if (theirs[kNextTransfers] != facts[kNextTransfers]) all.next_transfers.reset();
    all.replica_check = std::max(all.replica_check, theirs[kReplicaCheck]);
  }
  if (!same_flags) data_.all_reduce(at::from_blob(flags.data(), {std::ssize(flags)}, at::kInt), Reduce::kMax);

  std::span<const std::int32_t> rest = flags;
  for (Slot& slot : slots_) {
    const std::size_t count = slot.bucket->parameters().size();
    finish_bucket(slot, rest[0] != 0, rest.subspan(1, count), rest.subspan(1 + count, count));
    rest = rest.subspan(1 + (2 * count));
  }
  return all;
}

void Reduction::finish_bucket(Slot& slot, bool grew, std::span<const std::int32_t> dense,
                              std::span<const std::int32_t> sparse) {
  Bucket& bucket = *slot.bucket;
  if ((grew || !slot.sent) && std::ranges::max(dense) != 0) send(std::array{&slot}, /*ready=*/true);
  std::vector<std::pair<Parameter*, at::Tensor>> averages;
  for (Parameter& parameter : bucket.parameters()) {
    const std::size_t index = bucket.index_of(parameter);
    if (dense[index] != 0 || sparse[index] == kNewSparse) parameter.expects_sparse_gradient = dense[index] == 0;
    // An old one counts if another rank's copy of it has become part of a dense gradient.
    if (sparse[index] < (dense[index] != 0 ? kOldSparse : kNewSparse)) continue;
    const at::Tensor own = std::exchange(parameter.tensor.mutable_grad(), {});
    averages.emplace_back(&parameter, average_sparse_gradient(data_, parameter, own));
  }
  bucket.gradients->finish(dense);
  for (const auto& [parameter, average] : averages) {
    at::Tensor& gradient = parameter->tensor.mutable_grad();
    gradient = gradient.defined() ? gradient.add_(average) : average;
  }
}

void Reduction::abandon(const std::string& cause) {
  try {
    scheduler_.queue().drain();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the exception that ended the pass is the one to report
  }
  std::vector<std::vector<GradientStore::PackZeros>> packers(messages_.size());
  for (std::size_t position = 0; position < messages_.size(); ++position) {
    for (const Slot* slot : messages_[position])
      packers[position].push_back(slot->bucket->gradients->packer_of_zeros());
  }
  // Not the whole mesh, whose scheduler keeps this function.
  const auto send_zeros = [packers, data = mesh_.data, shard = mesh_.shard, replica = mesh_.replica](
                              std::size_t position, bool /*ready*/) {
    std::vector<Parcel> parcels;
    for (const GradientStore::PackZeros& pack : packers[position]) parcels.push_back(pack());
    average_parcels(*data, *shard, *replica, parcels);
  };
  scheduler_.abandon_backward(end_call(), cause, send_zeros);
  for (const Slot& slot : slots_) slot.bucket->gradients->finish({});
}

}  // namespace heddle
