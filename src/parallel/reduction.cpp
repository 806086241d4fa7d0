#include "parallel/reduction.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "compat/autograd_graph.h"

namespace heddle {
namespace {

constexpr int kNobody = std::numeric_limits<std::int32_t>::max();

std::span<std::int32_t> elements_of(const at::Tensor& flags) {
  return {flags.data_ptr<std::int32_t>(), static_cast<std::size_t>(flags.numel())};
}

}  // namespace

Reduction::Reduction(Group& group, std::span<const std::shared_ptr<Bucket>> buckets, const Call& call, Pace pace)
    : group_(group), pace_(pace) {
  std::size_t bytes = 0;
  slots_.reserve(buckets.size());
  for (const auto& bucket : buckets) {
    bucket->slot = slots_.size();
    bucket->gradients->begin();
    slots_.push_back({bucket});
    parameter_count_ += bucket->parameters().size();
    bytes += bucket->bytes();
  }
  call_ = {
      call.what + " over " + std::to_string(parameter_count_) + " parameters of " + std::to_string(bytes) + " bytes",
      call.site};
}

Reduction::~Reduction() {
  if (finished_) return;
  try {
    group_.queue().drain();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the exception that ended the pass is the one to report
  }
  for (Slot& slot : slots_) slot.bucket->gradients->finish({});
}

void Reduction::start(const at::Tensor& loss) {
  if (pace_ == Pace::kAtTheEnd) return;
  std::vector<GraphLeaf> leaves = leaves_of(loss);
  std::ranges::sort(leaves, std::greater(), &GraphLeaf::first_use);
  // A bucket's turn is when its last gradient is due here; 0 if this rank has nothing for it.
  const at::Tensor turns = at::zeros({static_cast<std::int64_t>(slots_.size())}, at::kInt);
  std::int32_t turn = 0;
  for (const GraphLeaf& leaf : leaves) {
    const Parameter* parameter = Parameter::of(leaf.tensor);
    if (parameter == nullptr) continue;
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
  group_.queue().post([this, turns] { agree_on_order(turns); });
}

void Reduction::agree_on_order(const at::Tensor& turns) {
  group_.agree(call_);
  group_.all_reduce(turns, Reduce::kMax);
  const auto turn = elements_of(turns);
  for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
    if (turn[slot] > 0) order_.push_back(slot);
  }
  std::ranges::stable_sort(order_, {}, [&](std::size_t slot) { return turn[slot]; });
  send_in_order();
}

void Reduction::on_gradient(Parameter& parameter) {
  Slot& slot = slots_[parameter.bucket->slot];
  if (slot.sealed) {  // a nested backward pass, which the graph did not show: it stays in .grad() until the end
    slot.grew_after_sealing = true;
    return;
  }
  slot.bucket->take_gradient(parameter);
  if (pace_ != Pace::kAtTheEnd && --slot.awaited == 0) seal(slot);
}

void Reduction::seal(Slot& slot) {
  slot.bucket->take_all_gradients();
  slot.sealed = true;
  if (pace_ == Pace::kOneAtATime && last_ticket_ > 0) {
    group_.queue().wait_for(last_ticket_);  // which leaves the queue idle
    for (; released_ < next_in_order_; ++released_) slots_[order_[released_]].bucket->gradients->release_input();
  }
  last_ticket_ = group_.queue().post([this, &slot] {
    slot.sendable = true;
    send_in_order();
  });
}

void Reduction::send_in_order() {
  while (next_in_order_ < order_.size() && slots_[order_[next_in_order_]].sendable) {
    // Again for each bucket, as a rank whose backward pass threw has gone on to something else.
    group_.agree({call_.what + ", bucket " + std::to_string(order_[next_in_order_]), call_.site});
    send(slots_[order_[next_in_order_++]]);
  }
}

void Reduction::send(Slot& slot) {
  slot.bucket->gradients->reduce();
  slot.sent = true;
}

LossFacts Reduction::finish(LossFacts own) {
  group_.queue().drain();
  for (Slot& slot : slots_) {
    if (!slot.sendable || slot.grew_after_sealing) slot.bucket->take_all_gradients();
    slot.sendable = true;
  }
  send_in_order();

  // One flag per parameter that got a gradient, one per bucket that grew after sealing, and two for the loss.
  const at::Tensor flags = at::zeros({static_cast<std::int64_t>(parameter_count_ + slots_.size() + 2)}, at::kInt);
  auto flag = elements_of(flags).begin();
  for (const Slot& slot : slots_) {
    *flag++ = slot.grew_after_sealing ? 1 : 0;
    for (const Parameter& parameter : slot.bucket->parameters())
      *flag++ = slot.bucket->gradients->has_gradient(parameter) ? 1 : 0;
  }
  flag[0] = own.has_graph ? 1 : 0;
  flag[1] = -own.non_finite_on.value_or(kNobody);  // so that the maximum picks the lowest rank
  group_.agree({"the end of " + call_.what, call_.site});
  group_.all_reduce(flags, Reduce::kMax);

  flag = elements_of(flags).begin();
  for (Slot& slot : slots_) {
    const bool grew = *flag++ != 0;
    const std::span<const std::int32_t> used(flag, slot.bucket->parameters().size());
    flag += std::ssize(used);
    if ((grew || !slot.sent) && std::ranges::max(used) != 0) send(slot);
    slot.bucket->gradients->finish(used);
  }
  finished_ = true;
  return {flag[0] != 0, flag[1] == -kNobody ? std::nullopt : std::optional(-flag[1])};
}

}  // namespace heddle
