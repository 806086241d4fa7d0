#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

namespace heddle {

/// Predicts the transfers that a rank will want, from what it wanted the last times on the same occasion.
///
/// One exception to an established order, such as an evaluation after an epoch, does not unseat it. An order that keeps
/// changing is not predicted at all, because a wrong prediction costs transfers.
class OrderMemory {
 public:
  /// Above 0: the gather of that unit. Otherwise: the bucket at minus that position.
  using Order = std::vector<std::int64_t>;

  /// Null if there is no good guess.
  [[nodiscard]] const Order* predict(std::uint64_t occasion) const {
    const auto entry = entries_.find(occasion);
    return entry != entries_.end() && entry->second.confidence > 0 ? &entry->second.order : nullptr;
  }

  void learn(std::uint64_t occasion, Order order) {
    if (entries_.size() >= kMostOccasions && !entries_.contains(occasion)) entries_.clear();
    const auto [place, is_new] = entries_.try_emplace(occasion);
    Entry& entry = place->second;
    if (is_new || entry.order == order) {
      entry = {std::move(order), std::min(entry.confidence + 1, 2)};
    } else if (--entry.confidence <= 0) {
      entry = {std::move(order), 0};
    }
  }

 private:
  static constexpr std::size_t kMostOccasions = 256;

  struct Entry {
    Order order;
    int confidence = 0;
  };

  std::unordered_map<std::uint64_t, Entry> entries_;
};

}  // namespace heddle
