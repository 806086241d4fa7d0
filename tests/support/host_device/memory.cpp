#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <array>
#include <cstring>
#include <mutex>
#include <set>
#include <unordered_set>

#include "support/host_device/parts.h"

namespace heddle::testing::host_device {
namespace {

constexpr int kSpoiled = 0xff;  // NaN as any float

struct Books {
  std::mutex mutex;
  std::array<c10::CachingAllocator::Stat, kDeviceCount> bytes;
  std::set<const void*> pinned;
};

Books& books() {
  static auto* const kBooks = new Books;
  return *kBooks;
}

struct Block {
  void* data;
  std::size_t bytes;
  c10::DeviceIndex index;
  /// The one that it was allocated on, and those recorded since.
  std::unordered_set<c10::Stream> streams;
  /// Then the graph frees it.
  bool is_in_graph = false;
};

/// As in CUDA's caching allocator, the memory is someone else's as soon as those streams have come this far.
void release(void* context) {
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  {
    const std::scoped_lock lock(books().mutex);
    books().bytes.at(block->index).decrease(block->bytes);
  }
  if (block->is_in_graph) {
    if (is_capturing() && block->bytes > 0)
      launch(current_stream(), [data = block->data, bytes = block->bytes] { std::memset(data, kSpoiled, bytes); });
    return;
  }
  const std::shared_ptr<void> last_one_spoils(block->data,
                                              [bytes = block->bytes, leaks = ignores_events()](void* data) {
                                                if (bytes > 0) std::memset(data, kSpoiled, bytes);
                                                if (!leaks) c10::free_cpu(data);
                                              });
  for (const c10::Stream& stream : block->streams) enqueue(stream, [last_one_spoils] {});
}

class Allocator final : public c10::DeviceAllocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    const c10::Stream stream = current_stream();
    {
      const std::scoped_lock lock(books().mutex);
      auto& in_use = books().bytes.at(stream.device_index());
      TORCH_CHECK_WITH(OutOfMemoryError, in_use.current + bytes <= kCapacity, "hostdev cannot allocate ", bytes,
                       " bytes");
      in_use.increase(bytes);
    }
    void* data = c10::alloc_cpu(bytes);
    if (bytes > 0) std::memset(data, kSpoiled, bytes);
    if (is_capturing()) keep_for_graph(std::shared_ptr<void>(data, &c10::free_cpu));
    return {data, new Block{data, bytes, stream.device_index(), {stream}, is_capturing()}, &release, stream.device()};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    const std::scoped_lock lock(books().mutex);
    if (auto* block = data.cast_context<Block>(&release)) block->streams.insert(stream);
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
  void resetPeakStats(c10::DeviceIndex index) override {
    const std::scoped_lock lock(books().mutex);
    books().bytes.at(index).reset_peak();
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const std::scoped_lock lock(books().mutex);
    c10::CachingDeviceAllocator::DeviceStats statistics;
    statistics.allocated_bytes[0] = statistics.reserved_bytes[0] = books().bytes.at(index);
    return statistics;
  }
  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex index) override {
    return {kCapacity - getDeviceStats(index).allocated_bytes[0].current, kCapacity};
  }
};

class PinnedAllocator final : public c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    const std::scoped_lock lock(books().mutex);
    books().pinned.insert(data);
    return {data, data, &unpin, c10::kCPU};
  }
  static void unpin(void* data) {
    const std::scoped_lock lock(books().mutex);
    books().pinned.erase(data);
    c10::free_cpu(data);
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

// Unlike the copies that at::native::cpu_fallback makes, it keeps strides, and it carries writes that a schema does
// not declare, such as batch norm's to its running statistics.
at::Tensor cpu_alias(const at::Tensor& tensor) {
  if (!tensor.is_privateuseone()) return tensor;
  const c10::Storage& memory = tensor.storage();
  c10::Storage storage(c10::Storage::use_byte_size_t(), memory.nbytes(), c10::DataPtr(memory.mutable_data(), at::kCPU),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

bool is_pinned(const void* address) {
  const std::scoped_lock lock(books().mutex);
  return books().pinned.contains(address);
}

c10::Allocator* pinned_allocator() {
  static auto* const kAllocator = new PinnedAllocator;
  return kAllocator;
}

void register_memory() { c10::SetAllocator(kType, new Allocator); }

}  // namespace heddle::testing::host_device
