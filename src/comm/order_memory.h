#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

namespace heddle {

/// Predicts the ranks' order of transfers: the one that they last negotiated on the same occasion, for as long as this
/// rank keeps wanting what it wanted then.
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
    return entry != entries_.end() && entry->second.confidence > 0 ? &entry->second.negotiated : nullptr;
  }

  /// `negotiated` is empty if the ranks replayed an order instead.
  void learn(std::uint64_t occasion, Order wanted, std::optional<Order> negotiated) {
    if (entries_.size() >= kMostOccasions && !entries_.contains(occasion)) entries_.clear();
    const auto [place, is_new] = entries_.try_emplace(occasion);
    Entry& entry = place->second;
    if (is_new || entry.wanted == wanted) {
      entry.confidence = std::min(entry.confidence + 1, 2);
      if (negotiated) entry.negotiated = std::move(*negotiated);
    } else if (--entry.confidence > 0) {
      return;
    } else {
      entry = {};
    }
    entry.wanted = std::move(wanted);
  }

 private:
  static constexpr std::size_t kMostOccasions = 256;

  struct Entry {
    Order wanted;
    Order negotiated;
    int confidence = 0;
  };

  std::unordered_map<std::uint64_t, Entry> entries_;
};

}  // namespace heddle
