#include "cpu/block_cache.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

#include "os/platform.h"

namespace heddle {
namespace {

constexpr std::size_t kSegmentBytes = std::size_t{32} << 20;

/// Gives the system the whole pages of a range, which read as zeros when next used.
void discard(std::byte* start, std::size_t bytes) {
  static const auto kPage = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t before_page = (kPage - (reinterpret_cast<std::uintptr_t>(start) % kPage)) % kPage;
  if (bytes >= before_page + kPage) platform::discard_pages(start + before_page, (bytes - before_page) / kPage * kPage);
}

}  // namespace

BlockCache::~BlockCache() {
  for (const auto& [start, segment] : segments_) munmap(start, segment.bytes);
}

void BlockCache::set_limits(Limits limits) {
  const std::scoped_lock lock(mutex_);
  if (limits.spare < limits_.spare || limits.largest_block < limits_.largest_block) drop_spare_memory();
  limits_ = limits;
}

void BlockCache::trim() {
  const std::scoped_lock lock(mutex_);
  drop_spare_memory();
}

void BlockCache::drop_spare_memory() {
  unmap_unused_segments();
  for (const auto& [start, bytes] : gaps_) discard(start, bytes);
}

std::byte* BlockCache::take(std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes > limits_.largest_block) return map_segment({bytes, /*is_for_one_block=*/true});
  const auto fit = gaps_by_size_.lower_bound({bytes, nullptr});
  const bool fits = fit != gaps_by_size_.end();
  const std::size_t available = fits ? fit->first : std::max(bytes, kSegmentBytes);
  std::byte* const block = fits ? fit->second : map_segment({available, /*is_for_one_block=*/false});
  if (fits) remove_gap(gaps_.find(block));
  if (block != nullptr && available > bytes) add_gap(block + bytes, available - bytes);
  return block;
}

void BlockCache::give_back(std::byte* block, std::size_t bytes) noexcept {
  const std::scoped_lock lock(mutex_);
  const auto segment = std::prev(segments_.upper_bound(block));
  const bool keeps = !segment->second.is_for_one_block && spare_ + bytes <= limits_.spare;
  std::byte* start = block;
  std::byte* end = block + bytes;
  // Gaps merge only within a segment, though the system may have put two side by side.
  if (const auto next = gaps_.find(end); next != gaps_.end() && end != segment->first + segment->second.bytes) {
    end += next->second;
    remove_gap(next);
  }
  if (auto previous = gaps_.lower_bound(start); start != segment->first && previous != gaps_.begin()) {
    if (--previous; previous->first + previous->second == start) {
      start = previous->first;
      remove_gap(previous);
    }
  }
  if (!keeps && std::cmp_equal(end - start, segment->second.bytes)) {
    munmap(start, segment->second.bytes);
    segments_.erase(segment);
    return;
  }
  if (!keeps) discard(block, bytes);
  add_gap(start, end - start);
}

std::byte* BlockCache::map_segment(Segment segment) {
  const auto map = [&] { return mmap(nullptr, segment.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0); };
  void* start = map();
  if (start == MAP_FAILED) {
    unmap_unused_segments();
    start = map();
  }
  if (start == MAP_FAILED) return nullptr;
  platform::prefer_huge_pages(start, segment.bytes);
  return segments_.emplace(static_cast<std::byte*>(start), segment).first->first;
}

void BlockCache::unmap_unused_segments() {
  std::erase_if(segments_, [this](const auto& segment) {
    const auto gap = gaps_.find(segment.first);
    if (gap == gaps_.end() || gap->second != segment.second.bytes) return false;
    munmap(gap->first, gap->second);
    remove_gap(gap);
    return true;
  });
}

void BlockCache::add_gap(std::byte* start, std::size_t bytes) {
  gaps_.emplace(start, bytes);
  gaps_by_size_.emplace(bytes, start);
  spare_ += bytes;
}

void BlockCache::remove_gap(Gaps::iterator gap) {
  spare_ -= gap->second;
  gaps_by_size_.erase({gap->second, gap->first});
  gaps_.erase(gap);
}

}  // namespace heddle
