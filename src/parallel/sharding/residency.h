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
#include "os/tripwire.h"

namespace heddle {

/// Where a unit's full weights go while they are in memory.
class Gatherable {
 public:
  virtual void install(const at::Tensor& full) = 0;
  /// Afterwards, asking for the weights' address throws. With a `decoy`, a mutable pointer is watched for instead, and
  /// a const one leads there.
  virtual void evict(void* decoy) = 0;
  /// Whether a mutable pointer to the weights would be the program's, and not an operator's.
  virtual void watch(bool on) = 0;

 protected:
  ~Gatherable() = default;
};

/// Decides which units are gathered: the one in use and the next, as the last pass that began alike used them.
///
/// A unit stays until the pass ends if the program takes a pointer to it. LibTorch reports only mutable pointers, and
/// only from a storage that throws for no pointer at all. So during a pass, absent units point at a tripwire, which
/// catches the const ones.
class Residency {
 public:
  explicit Residency(const Mesh& mesh)
      : group_(mesh.shard), scheduler_(mesh.scheduler), announces_kept_units_(mesh.world->rank() == 0) {}

  /// Registers the unit of which this rank holds `shard`, to be gathered with `options`. Every rank must add the same
  /// ones in the same order.
  std::int64_t add(Gatherable& weights, std::string name, at::Tensor shard, at::TensorOptions options);
  void remove(std::int64_t id);

  /// Around a forward or backward pass. Leaving the outermost releases everything.
  void enter_pass(bool with_gradients);
  void leave_pass() noexcept;
  [[nodiscard]] bool in_pass() const;
  /// Throws a `UsageError` if the program has read a unit that was not gathered, through a const pointer.
  void require_no_stray_reads();
  /// Drops the unit's gathered copy, before its shard changes. It waits for another thread's operator that uses it.
  void invalidate(std::int64_t id);

  /// Keeps the weights in memory until `unpin`. `ahead` also starts gathering what comes next.
  void pin(std::int64_t id, bool ahead);
  void unpin(std::int64_t id);
  /// Keeps the weights in memory until the pass ends. The first that the program has not `asked` for gets a notice.
  void keep(std::int64_t id, bool asked);

 private:
  struct Entry {
    Gatherable* weights;
    std::shared_ptr<const UnitShard> shard;
    std::size_t bytes;
    bool resident = false;
    int pins = 0;
    bool kept = false;
    std::uint64_t last_use = 0;
    std::optional<std::uint64_t> ticket = {};  // of a gather under way
    at::Tensor arrived = {};
  };

  void release_all() noexcept;
  void drop(Entry& entry) noexcept;
  [[nodiscard]] void* decoy_for(const Entry& entry) const;
  void point_absent_units() noexcept;
  bool make_room(std::size_t bytes);
  [[nodiscard]] bool is_small(const Entry& entry) const { return entry.bytes <= largest_bytes_ / 16; }
  void prefetch_after(std::int64_t id);
  TransferScheduler::GatherHint take_hint();

  std::shared_ptr<Group> group_;
  std::shared_ptr<TransferScheduler> scheduler_;
  bool announces_kept_units_;
  std::unique_ptr<Tripwire> tripwire_;
  bool needs_new_tripwire_ = false;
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
