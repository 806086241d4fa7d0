#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "comm/mesh.h"

namespace heddle {

/// Where a unit's full weights go while they are in memory.
class Gatherable {
 public:
  virtual void install(const at::Tensor& full) = 0;
  virtual void evict() = 0;

 protected:
  ~Gatherable() = default;
};

/// Decides which units are gathered: the one in use and the next, as the last pass that began alike used them.
class Residency {
 public:
  explicit Residency(const Mesh& mesh) : group_(mesh.shard), scheduler_(mesh.scheduler) {}

  /// Registers the unit of which this rank holds `shard`, to be gathered with `options`. Every rank must add the same
  /// ones in the same order.
  std::int64_t add(Gatherable& weights, std::string name, at::Tensor shard, at::TensorOptions options);
  void remove(std::int64_t id);

  /// Around a forward or backward pass. Leaving the outermost releases everything.
  void enter_pass(bool with_gradients);
  void leave_pass() noexcept;
  [[nodiscard]] bool in_pass() const;
  void release_all() noexcept;
  /// Drops the unit's gathered copy, before its shard changes. It waits for another thread's operator that uses it.
  void invalidate(std::int64_t id);

  /// Keeps the weights in memory until `unpin`. `ahead` also starts gathering what comes next.
  void pin(std::int64_t id, bool ahead);
  void unpin(std::int64_t id);

 private:
  struct Entry {
    Gatherable* weights;
    std::shared_ptr<const UnitShard> shard;
    std::size_t bytes;
    bool resident = false;
    int pins = 0;
    std::uint64_t last_use = 0;
    std::optional<std::uint64_t> ticket = {};  // of a gather under way
    at::Tensor arrived = {};
  };

  void drop(Entry& entry) noexcept;
  bool make_room(std::size_t bytes);
  [[nodiscard]] bool is_small(const Entry& entry) const { return entry.bytes <= largest_bytes_ / 16; }
  void prefetch_after(std::int64_t id);
  TransferScheduler::GatherHint take_hint();

  std::shared_ptr<Group> group_;
  std::shared_ptr<TransferScheduler> scheduler_;
  std::atomic<int> depth_ = 0;
  std::recursive_mutex mutex_;  // operators may come from several threads
  std::condition_variable_any unpinned_;
  std::map<std::int64_t, Entry> entries_;
  std::vector<Entry*> loaded_;  // resident or on their way
  std::uint64_t clock_ = 0;
  std::size_t largest_bytes_ = 0;
  TransferScheduler::GatherHint hint_;
  std::vector<std::int64_t> trace_;
  bool trace_is_backward_ = false;
  std::map<std::pair<bool, std::int64_t>, std::vector<std::int64_t>> earlier_traces_;
};

}  // namespace heddle
