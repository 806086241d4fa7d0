#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <utility>

namespace heddle {

/// Large blocks of memory, cut by best fit from segments of huge pages. Freed blocks are kept, so that the next step
/// need not fault them in again. Thread-safe.
class BlockCache {
 public:
  struct Limits {
    /// Larger blocks go back to the system when they are freed, and so fragment nothing.
    std::size_t largest_block;
    /// Memory that is freed while the cache has this much to spare goes back too.
    std::size_t spare;
  };

  BlockCache() = default;
  ~BlockCache();
  BlockCache(const BlockCache&) = delete;
  BlockCache& operator=(const BlockCache&) = delete;

  void set_limits(Limits limits);
  /// Gives the system all that is not in use.
  void trim();

  /// `bytes` must be a multiple of the alignment wanted. Null if the system has no more.
  std::byte* take(std::size_t bytes);
  void give_back(std::byte* block, std::size_t bytes) noexcept;

  /// For a `fork`, whose child must not find the cache locked.
  std::mutex& mutex() { return mutex_; }

 private:
  struct Segment {
    std::size_t bytes;
    bool is_for_one_block;
  };
  using Gaps = std::map<std::byte*, std::size_t>;

  std::byte* map_segment(Segment segment);
  void unmap_unused_segments();
  void drop_spare_memory();
  void add_gap(std::byte* start, std::size_t bytes);
  void remove_gap(Gaps::iterator gap);

  std::mutex mutex_;
  Limits limits_ = {0, 0};
  std::map<std::byte*, Segment> segments_;
  Gaps gaps_;
  std::set<std::pair<std::size_t, std::byte*>> gaps_by_size_;
  std::size_t spare_ = 0;
};

}  // namespace heddle
