#include "parallel/sharding/residency.h"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "compat/autograd_graph.h"

namespace heddle {

std::int64_t Residency::add(Gatherable& weights, std::string name, at::Tensor shard, at::TensorOptions options) {
  const std::scoped_lock lock(mutex_);
  const std::size_t bytes = shard.numel() * group_->size() * options.dtype().itemsize();
  const auto unit = scheduler_->units().add(std::move(name), std::move(shard), options);
  entries_.emplace(unit->id, Entry{&weights, unit, bytes});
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
}

void Residency::leave_pass() noexcept {
  if (--depth_ == 0) release_all();
}

void Residency::release_all() noexcept {
  const std::scoped_lock lock(mutex_);
  for (Entry* entry : std::vector(loaded_)) {
    if (entry->pins == 0) drop(*entry);
  }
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
  if (std::exchange(entry.resident, false)) entry.weights->evict();
  std::erase(loaded_, &entry);
}

bool Residency::make_room(std::size_t bytes) {
  largest_bytes_ = std::max(largest_bytes_, bytes);
  // The budget is two of the largest units, plus an eighth for small shared ones, which are evicted last.
  const std::size_t budget = (2 * largest_bytes_) + (largest_bytes_ / 8);
  const auto keep_order = [this](const Entry* entry) {
    return std::tuple(entry->pins > 0, is_small(*entry), entry->last_use);
  };
  std::size_t total = bytes;
  for (const Entry* entry : loaded_) total += entry->bytes;
  while (total > budget) {
    Entry* victim = std::ranges::min(loaded_, {}, keep_order);
    if (victim->pins > 0) return false;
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
  ++entry.pins;
  entry.last_use = ++clock_;
  if (ahead && !is_small(entry) && (trace_.empty() || trace_.back() != id)) prefetch_after(id);
}

void Residency::unpin(std::int64_t id) {
  const std::scoped_lock lock(mutex_);
  if (--entries_.at(id).pins == 0) unpinned_.notify_all();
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
