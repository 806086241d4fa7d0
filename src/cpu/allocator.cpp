#include "cpu/allocator.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <memory>

#include "compat/cpu_allocator.h"
#include "cpu/block_cache.h"
#include "os/platform.h"

namespace heddle {
namespace {

constexpr std::size_t kLeastCached = std::size_t{32} << 10;  // malloc reuses smaller blocks well

/// Just before each tensor's data.
struct Header {
  void* from_malloc;  // or null, if from the cache
  std::size_t bytes;
  std::uintptr_t seal;
};

std::uintptr_t seal_of(const void* data) { return ~reinterpret_cast<std::uintptr_t>(data); }
std::size_t with_header(std::size_t bytes) {
  return (bytes + (2 * kTensorAlignment) - 1) / kTensorAlignment * kTensorAlignment;
}

std::atomic<std::size_t> now = 0;
std::atomic<std::size_t> peak = 0;

BlockCache& cache() {
  static auto* const kCache = new BlockCache;  // never freed: a tensor in a static variable may outlive it
  return *kCache;
}

void* acquire(std::size_t bytes) {
  std::size_t room = with_header(bytes);
  void* block = bytes >= kLeastCached && bytes < room ? cache().take(room) : nullptr;
  void* from_malloc = nullptr;
  if (block == nullptr) {
    // malloc is faster than its aligned variants. If it fails, LibTorch's allocator throws the usual error.
    room = std::max(bytes, room + kTensorAlignment);
    from_malloc = std::malloc(room);
    if (from_malloc == nullptr) from_malloc = allocate_as_libtorch(room);
    block = from_malloc;
    std::align(kTensorAlignment, 1, block, room);
  }
  void* data = static_cast<std::byte*>(block) + kTensorAlignment;
  static_cast<Header*>(data)[-1] = {from_malloc, bytes, seal_of(data)};
  return data;
}

void release(void* data) {
  Header& header = static_cast<Header*>(data)[-1];
  now.fetch_sub(header.bytes, std::memory_order_relaxed);
  header.seal = 0;
  if (header.from_malloc != nullptr) return std::free(header.from_malloc);
  cache().give_back(static_cast<std::byte*>(data) - kTensorAlignment, with_header(header.bytes));
}

/// oneDNN frees through whichever allocator is current, so `data` may come from the one that Heddle's replaced.
[[gnu::no_sanitize_address]] void release_any(void* data) {
  if (data == nullptr) return;
  (static_cast<Header*>(data) - 1)->seal == seal_of(data) ? release(data) : free_as_libtorch(data);
}

class HostAllocator final : public c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, nullptr, &release_any, c10::kCPU};
    void* data = acquire(bytes);
    const std::size_t total = now.fetch_add(bytes, std::memory_order_relaxed) + bytes;
    for (std::size_t seen = peak; seen < total && !peak.compare_exchange_weak(seen, total);) {
    }
    return {data, data, &release_any, c10::kCPU};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release_any; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }
};

c10::Allocator* host_allocator() {
  static auto* const kAllocator = new HostAllocator;  // never freed: a tensor in a static variable may outlive it
  return kAllocator;
}

}  // namespace

void install_host_allocator() {
  if (!cpu_allocator_is_default()) return;
  const auto unlock = [] { cache().mutex().unlock(); };
  [[maybe_unused]] static const int kOnce = pthread_atfork([] { cache().mutex().lock(); }, unlock, unlock);
  replace_cpu_allocator(host_allocator());
}

void set_host_caching(HostCaching caching, int local_processes) {
  constexpr std::size_t kMiB = std::size_t{1} << 20;
  const std::size_t most = std::min(1024 * kMiB, platform::host_memory().total / 16 / local_processes);
  cache().set_limits({.largest_block = caching == HostCaching::kAll ? most : kMiB, .spare = most});
}

void trim_host_cache() { cache().trim(); }

std::optional<TensorBytes> host_tensor_bytes() {
  if (current_cpu_allocator() != host_allocator()) return std::nullopt;
  return TensorBytes{now, peak};
}

void reset_host_tensor_peak() { peak = now.load(); }

}  // namespace heddle
