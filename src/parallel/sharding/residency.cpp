#include "parallel/sharding/residency.h"

#include <heddle/error.h>

#include <algorithm>
#include <ranges>
#include <tuple>

#include "base/text.h"
#include "compat/autograd_graph.h"
#include "compat/released_storage.h"

namespace heddle {

std::int64_t Residency::add(Gatherable& weights, std::string name, at::Tensor shard, at::TensorOptions options) {
  const std::scoped_lock lock(mutex_);
  const std::size_t bytes = shard.numel() * group_->size() * options.dtype().itemsize();
  const auto unit = scheduler_->units().add(std::move(name), std::move(shard), options);
  entries_.emplace(unit->id, Entry{&weights, unit, bytes});
  needs_new_tripwire_ = kCanWatchAddresses;
  return unit->id;
}

void Residency::remove(std::int64_t id) {
  const std::scoped_lock lock(mutex_);
  drop(entries_.at(id));
  entries_.erase(id);
  trace_.clear();
  earlier_traces_.clear();
  largest_bytes_ = 0;
}

bool Residency::in_pass() const { return depth_ > 0 || in_backward_pass(); }

void Residency::enter_pass(bool with_gradients) {
  if (depth_++ > 0) return;
  const std::scoped_lock lock(mutex_);
  hint_ = {.follows_evaluation = !hint_.with_gradients, .with_gradients = with_gradients};
  if (std::exchange(needs_new_tripwire_, false)) {
    std::size_t bytes = 1;
    for (const auto& [id, entry] : entries_) bytes = std::max(bytes, entry.bytes);
    tripwire_ = Tripwire::create(bytes);
  }
  point_absent_units();
}

void Residency::require_no_stray_reads() {
  const std::scoped_lock lock(mutex_);
  if (!tripwire_ || !tripwire_->was_read()) return;
  tripwire_ = Tripwire::create(tripwire_->size());
  point_absent_units();
  throw UsageError(
      "[fsdp] This pass read a weight through a const pointer, as from const_data_ptr, while its unit was not "
      "gathered. "
      "Call heddle::keep_gathered(weight) before you take the pointer.");
}

void* Residency::decoy_for(const Entry& entry) const {
  return depth_ > 0 && tripwire_ && entry.bytes <= tripwire_->size() ? tripwire_->address() : nullptr;
}

void Residency::point_absent_units() noexcept {
  for (auto& [id, entry] : entries_) {
    if (kCanWatchAddresses && !entry.resident) entry.weights->evict(decoy_for(entry));
  }
}

void Residency::leave_pass() noexcept {
  if (--depth_ == 0) release_all();
}

void Residency::release_all() noexcept {
  const std::scoped_lock lock(mutex_);
  for (Entry* entry : std::vector(loaded_)) {
    if (entry->pins == 0) drop(*entry);
    entry->kept = false;
  }
  point_absent_units();
  if (!trace_.empty()) earlier_traces_[{trace_is_backward_, trace_.front()}] = trace_;
  trace_.clear();
}

void Residency::invalidate(std::int64_t id) {
  std::unique_lock lock(mutex_);
  Entry& entry = entries_.at(id);
  unpinned_.wait(lock, [&] { return entry.pins == 0; });
  if (entry.resident || entry.ticket || entry.arrived.defined()) drop(entry);
}

TransferScheduler::GatherHint Residency::take_hint() {
  const TransferScheduler::GatherHint hint = hint_;
  hint_.follows_evaluation = false;
  return hint;
}

void Residency::drop(Entry& entry) noexcept {
  if (entry.ticket) scheduler_->queue().wait_quietly_for(*std::exchange(entry.ticket, std::nullopt));
  scheduler_->queue().follow_current_stream();
  entry.arrived.reset();
  if (std::exchange(entry.resident, false)) entry.weights->evict(decoy_for(entry));
  entry.kept = false;
  std::erase(loaded_, &entry);
}

bool Residency::make_room(std::size_t bytes) {
  largest_bytes_ = std::max(largest_bytes_, bytes);
  // The budget is two of the largest units, plus an eighth for small shared ones, which are evicted last.
  const std::size_t budget = (2 * largest_bytes_) + (largest_bytes_ / 8);
  const auto must_stay = [](const Entry* entry) { return entry->pins > 0 || entry->kept; };
  const auto keep_order = [&](const Entry* entry) {
    return std::tuple(must_stay(entry), is_small(*entry), entry->last_use);
  };
  std::size_t total = bytes;
  for (const Entry* entry : loaded_) total += entry->kept ? 0 : entry->bytes;
  while (total > budget) {
    Entry* victim = std::ranges::min(loaded_, {}, keep_order);
    if (must_stay(victim)) return false;
    total -= victim->bytes;
    drop(*victim);
  }
  return true;
}

void Residency::pin(std::int64_t id, bool ahead) {
  const auto admitted = group_->gate()->admit_pass();
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_.at(id);
  if (!entry.resident) {
    if (const auto ticket = std::exchange(entry.ticket, std::nullopt)) scheduler_->queue().wait_for(*ticket);
    if (!entry.arrived.defined()) {
      std::erase(loaded_, &entry);
      make_room(entry.bytes);  // an operator that needs more than the budget gets it
      scheduler_->queue().drain();
      entry.arrived = scheduler_->gather(*entry.shard, take_hint());
      loaded_.push_back(&entry);
    }
    entry.weights->install(std::exchange(entry.arrived, {}));
    entry.resident = true;
  }
  if (entry.pins++ == 0) entry.weights->watch(false);
  entry.last_use = ++clock_;
  if (ahead && !is_small(entry) && (trace_.empty() || trace_.back() != id)) prefetch_after(id);
}

void Residency::unpin(std::int64_t id) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_.at(id);
  if (--entry.pins > 0) return;
  entry.weights->watch(!entry.kept);
  unpinned_.notify_all();
}

void Residency::keep(std::int64_t id, bool asked) {
  pin(id, /*ahead=*/true);
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_.at(id);
  entry.kept = true;
  unpin(id);
  if (asked || !std::exchange(announces_kept_units_, false)) return;
  notice(concat("The program took a raw pointer into ", entry.shard->name, ". Under fsdp such a unit stays gathered ",
                "until the pass ends, and writes through the pointer are lost. If that is as meant, call ",
                "heddle::keep_gathered(weight) first."));
}

void Residency::prefetch_after(std::int64_t id) {
  if (trace_.empty()) trace_is_backward_ = in_backward_pass();
  trace_.push_back(id);
  const std::vector<std::int64_t>& earlier = earlier_traces_[{trace_is_backward_, trace_.front()}];
  if (earlier.empty()) hint_.is_warming_up = true;
  if (earlier.size() <= trace_.size() || earlier[trace_.size() - 1] != id) return;

  Entry& next = entries_.at(earlier[trace_.size()]);
  if (next.resident || next.ticket || !make_room(next.bytes)) return;
  loaded_.push_back(&next);
  next.last_use = ++clock_;
  next.ticket = scheduler_->queue().post(
      [this, &next, hint = take_hint()] { next.arrived = scheduler_->gather(*next.shard, hint); });
}

}  // namespace heddle
