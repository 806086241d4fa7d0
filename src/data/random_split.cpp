#include <heddle/error.h>
#include <heddle/random_split.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/text.h"
#include "data/schedule.h"

namespace heddle::detail {
namespace {

[[noreturn]] void refuse_split(const auto&... parts) { throw UsageError(concat("[random_split] ", parts...)); }

/// As in Python: rounded down, with what is left over dealt out from the first part on. A share of 0 stays empty.
std::vector<std::size_t> counts_for(const std::vector<double>& fractions, std::size_t size) {
  const double sum = std::accumulate(fractions.begin(), fractions.end(), 0.0);
  if (std::abs(sum - 1) > 1e-6) refuse_split("The fractions must sum to 1, and sum to ", sum, ".");
  std::vector<std::size_t> counts;
  std::size_t left = size;
  for (const double fraction : fractions) {
    counts.push_back(std::min(left, static_cast<std::size_t>(fraction * static_cast<double>(size))));
    left -= counts.back();
  }
  for (std::size_t part = 0; left > 0; part = (part + 1) % counts.size()) {
    if (fractions[part] > 0) ++counts[part], --left;
  }
  for (std::size_t part = 0; part < counts.size(); ++part) {
    if (counts[part] == 0 && fractions[part] > 0) {
      refuse_split("A fraction of ", fractions[part], " of ", size, " samples is empty. Give counts instead.");
    }
  }
  return counts;
}

std::vector<std::size_t> checked_counts(const std::vector<double>& counts, std::size_t size) {
  const double sum = std::accumulate(counts.begin(), counts.end(), 0.0);
  if (sum != static_cast<double>(size)) {
    refuse_split("The counts must sum to the dataset's ", size,
                 " samples. For proportions, give fractions: {0.9, 0.1}.");
  }
  return {counts.begin(), counts.end()};
}

}  // namespace

std::vector<SampleIndices> split_indices(std::optional<std::size_t> size, const std::vector<double>& shares,
                                         bool are_fractions, std::uint64_t seed) {
  if (!size) refuse_split("The dataset's size() returns no value, so its samples cannot be dealt out.");
  for (const double share : shares) {
    if (share < 0 || std::isnan(share)) refuse_split("A share is ", share, ". Each must be 0 or more.");
  }
  // An epoch number that no loader reaches, so that no loader's shuffle equals the split's.
  const SampleIndices order = shuffled_order(*size, seed, std::numeric_limits<std::uint64_t>::max());
  std::vector<SampleIndices> parts;
  auto next = order.begin();
  for (const std::size_t count : are_fractions ? counts_for(shares, *size) : checked_counts(shares, *size)) {
    parts.emplace_back(next, next + count);
    next += count;
  }
  return parts;
}

SampleIndices look_up(const SampleIndices& table, c10::ArrayRef<std::size_t> positions) {
  SampleIndices indices;
  indices.reserve(positions.size());
  for (const std::size_t position : positions) {
    if (position >= table.size()) {
      throw UsageError(concat("[Subset] Sample ", position, " was asked for, and it has ", table.size(), "."));
    }
    indices.push_back(table[position]);
  }
  return indices;
}

}  // namespace heddle::detail
