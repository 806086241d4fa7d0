#include "parallel/sharding/spill.h"

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <vector>

#include "base/text.h"
#include "compat/operator_watch.h"
#include "compat/released_storage.h"
#include "compat/storage.h"
#include "compat/tensor.h"
#include "cpu/allocator.h"

namespace heddle {
namespace {

constexpr std::size_t kWorthSpillingBytes = std::size_t{16} << 10;
constexpr std::size_t kLeastBytesBetweenTrims = std::size_t{8} << 20;

thread_local Spill* running_spill = nullptr;

template <class Entries>
void drop_freed(Entries& entries) {
  std::erase_if(entries, [](const auto& entry) { return entry.second.storage.expired(); });
}

/// In an order that is the same on every rank, which addresses are not.
template <class Entries>
auto by_last_use(Entries& entries) {
  drop_freed(entries);
  std::vector<typename Entries::mapped_type*> sorted;
  sorted.reserve(entries.size());
  for (auto& entry : entries) sorted.push_back(&entry.second);
  std::ranges::sort(sorted, {}, [](const auto* entry) { return entry->last_use; });
  return sorted;
}

}  // namespace

class Spill::Watch final : public OperatorWatch {
 public:
  explicit Watch(Spill& spill) : spill_(spill) {}

  void before(const c10::FunctionSchema& /*schema*/, std::span<const c10::IValue> arguments) override {
    // The last one before this operator stays too: the program may hold a pointer to it.
    keep_from_ = spill_.clock_;
    grew_ = false;
    inputs_.clear();
    for (const c10::IValue& argument : arguments) {
      for_each_tensor(argument, [&](const at::Tensor& tensor) {
        inputs_.insert(storage_of(tensor));
        grew_ = spill_.touch(tensor) || grew_;
      });
    }
  }

  void after(std::span<const c10::IValue> results) override {
    for (const c10::IValue& result : results) {
      for_each_tensor(result, [&](const at::Tensor& tensor) {
        if (!inputs_.contains(storage_of(tensor))) grew_ = spill_.track(tensor) || grew_;
      });
    }
    if (grew_) spill_.enforce_budget(keep_from_);
  }

 private:
  Spill& spill_;
  std::set<const c10::StorageImpl*> inputs_;
  std::uint64_t keep_from_ = 0;
  bool grew_ = false;
};

void Spill::run(const std::function<void()>& work) {
  if (group_.size() == 1) return work();
  const Watch watch(*this);
  const auto leave = c10::make_scope_exit([outer = std::exchange(running_spill, this)] { running_spill = outer; });
  work();
}

c10::Storage Spill::load(const Origin& origin) {
  Spill* const spill = running_spill;
  if (spill == nullptr || origin.bytes < std::min(kWorthSpillingBytes, spill->budget_bytes_)) {
    c10::Storage storage = storage_on_cpu(static_cast<std::int64_t>(origin.bytes));
    origin.read(0, storage.mutable_data(), origin.bytes);
    Group alone;
    origin.verify({static_cast<const char*>(storage.data()), origin.bytes}, alone);
    return storage;
  }
  c10::Storage storage = storage_without_memory(origin.bytes);
  Entry entry{storage.getWeakStorageImpl(), ++spill->clock_, {}, /*is_as_loaded=*/true};
  origin.verify(spill->keep_part(entry, origin.read), spill->group_);
  spill->entries_.emplace(storage_of(storage), std::move(entry));
  return storage;
}

bool Spill::use(const at::Tensor& tensor) {
  const bool was_spilled = touch(tensor);
  if (was_spilled) enforce_budget(clock_);
  return was_spilled;
}

bool Spill::copy_range(const at::Tensor& tensor, std::int64_t first, const at::Tensor& into) {
  if (group_.size() == 1) return false;
  // Parts that have become shards would otherwise stay in the allocator, beside those.
  bytes_since_trim_ += tensor.nbytes();
  if (bytes_since_trim_ > std::max(budget_bytes_, kLeastBytesBetweenTrims)) {
    bytes_since_trim_ = 0;
    drop_freed(entries_);
    trim_host_cache();
  }
  const auto found = entries_.find(storage_of(tensor));
  const std::size_t most = std::max(budget_bytes_, kWorthSpillingBytes);
  if (found == entries_.end() || !found->second.part.defined() || tensor.nbytes() <= most ||
      tensor.nbytes() != storage_of(tensor)->nbytes() || !tensor.is_non_overlapping_and_dense()) {
    use(tensor);
    return false;
  }
  const at::Tensor& part = found->second.part;
  const at::Tensor wanted = into.view(at::kByte);
  const std::int64_t wanted_start = first * tensor.element_size();
  const std::int64_t step = (static_cast<std::int64_t>(most) / group_.size()) + 1;
  group_.agree({concat("setup, sharding a tensor of ", tensor.nbytes(), " bytes")});
  for (std::int64_t offset = 0; offset < part.numel(); offset += step) {
    const at::Tensor own = part.slice(0, offset, offset + step);
    const at::Tensor all = at::empty({group_.size() * own.numel()}, at::device(group_.bulk_device()).dtype(at::kByte));
    group_.all_gather(all, own);
    for (int rank = 0; rank < group_.size(); ++rank) {
      const std::int64_t in_wanted = (rank * part.numel()) + offset - wanted_start;
      const std::int64_t start = std::max<std::int64_t>(in_wanted, 0);
      const std::int64_t length = std::min(in_wanted + own.numel(), wanted.numel()) - start;
      if (length > 0)
        wanted.narrow(0, start, length).copy_(all.narrow(0, (rank * own.numel()) + start - in_wanted, length));
    }
  }
  return true;
}

bool Spill::is_as_loaded(const at::Tensor& tensor) const {
  const auto found = entries_.find(storage_of(tensor));
  return found != entries_.end() && found->second.is_as_loaded;
}

void Spill::restore_all() {
  for (Entry* entry : by_last_use(entries_)) {
    if (entry->part.defined()) restore(*entry);
  }
  entries_.clear();
}

bool Spill::touch(const at::Tensor& tensor) {
  const auto entry = entries_.find(storage_of(tensor));
  if (entry == entries_.end()) return false;
  entry->second.last_use = ++clock_;
  if (!entry->second.part.defined()) return false;
  restore(entry->second);
  return true;
}

bool Spill::track(const at::Tensor& tensor) {
  const c10::StorageImpl* storage = storage_of(tensor);
  if (storage == nullptr || !tensor.is_cpu() || !storage->resizable() ||
      storage->nbytes() < std::min(kWorthSpillingBytes, budget_bytes_)) {
    return false;
  }
  return entries_.emplace(storage, Entry{tensor.storage().getWeakStorageImpl(), ++clock_}).second;
}

void Spill::enforce_budget(std::uint64_t keep_from) {
  std::vector<Entry*> whole = by_last_use(entries_);
  std::erase_if(whole, [](const Entry* entry) { return entry->part.defined(); });
  std::size_t bytes = 0;
  for (const Entry* entry : whole) bytes += entry->storage.lock()->nbytes();
  for (Entry* entry : whole) {
    if (bytes <= budget_bytes_ || entry->last_use >= keep_from) return;
    bytes -= entry->storage.lock()->nbytes();
    spill(*entry);
  }
}

void Spill::spill(Entry& entry) {
  const auto* whole = static_cast<const std::byte*>(entry.storage.lock()->data());
  keep_part(entry,
            [whole](std::size_t start, void* into, std::size_t count) { std::memcpy(into, whole + start, count); });
}

std::string_view Spill::keep_part(Entry& entry, const decltype(Origin::read)& read) {
  const auto storage = entry.storage.lock();
  const std::size_t each = (storage->nbytes() + group_.size() - 1) / group_.size();
  const std::size_t start = std::min(each * group_.rank(), storage->nbytes());
  entry.part = empty_on_cpu({static_cast<std::int64_t>(each)}, at::kByte);
  const std::size_t count = std::min(each, storage->nbytes() - start);
  read(start, entry.part.data_ptr(), count);
  release_storage(*storage,
                  "[setup] While a model is built in shards, only its most recently used tensors have an address. "
                  "Fill a tensor right after making it, or through tensor operations such as copy_.");
  return {static_cast<const char*>(entry.part.const_data_ptr()), count};
}

void Spill::restore(Entry& entry) {
  const auto storage = entry.storage.lock();
  group_.agree({concat("setup, building a tensor of ", storage->nbytes(), " bytes in step ", entry.last_use)});
  const at::Tensor whole =
      at::empty({entry.part.numel() * group_.size()}, at::device(group_.bulk_device()).dtype(at::kByte));
  group_.all_gather(whole, std::exchange(entry.part, {}));
  refill_storage(*storage, whole.cpu());
  entry.is_as_loaded = false;
}

}  // namespace heddle
