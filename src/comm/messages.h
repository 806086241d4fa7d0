#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

namespace heddle {

/// Buckets of this size suit shared memory.
inline constexpr std::size_t kBucketBytes = std::size_t{8} << 20;
/// NCCL needs messages of about this size to fill its links. It is that of the buckets of PyTorch's DDP.
inline constexpr std::size_t kDeviceMessageBytes = std::size_t{25} << 20;
/// Between hosts' memories, packing pays only for small tensors.
inline constexpr std::size_t kHostMessageBytes = std::size_t{1} << 20;

/// What an item adds to a message.
struct Load {
  std::size_t bytes;
  /// Only items of one kind travel together. One without a kind travels alone.
  std::optional<int> kind;
};

/// Cuts `items` into runs of at most `most_bytes`, or of one item.
template <class Item, class LoadOf>
std::vector<std::span<const Item>> cut_into_messages(const std::vector<Item>& items, std::size_t most_bytes,
                                                     const LoadOf& load_of) {
  std::vector<std::span<const Item>> messages;
  Load open{0, std::nullopt};
  for (const Item& item : items) {
    const Load load = load_of(item);
    if (load.kind && load.kind == open.kind && open.bytes + load.bytes <= most_bytes) {
      open.bytes += load.bytes;
      messages.back() = {messages.back().data(), messages.back().size() + 1};
    } else {
      open = load;
      messages.emplace_back(&item, 1);
    }
  }
  return messages;
}

}  // namespace heddle
