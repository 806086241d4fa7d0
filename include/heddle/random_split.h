#pragma once

#include <heddle/detail/batch_source.h>
#include <heddle/detail/mappable_dataset.h>

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

namespace heddle {
namespace detail {

using SampleIndices = std::vector<std::size_t>;

std::vector<SampleIndices> split_indices(std::optional<std::size_t> size, const std::vector<double>& shares,
                                         bool are_fractions, std::uint64_t seed);
/// `table[i]` for each `i` of `positions`.
SampleIndices look_up(const SampleIndices& table, c10::ArrayRef<std::size_t> positions);

/// Makes a dataset that cannot be copied into one that can: the copies take turns.
template <class Dataset>
class DatasetInTurns {
 public:
  explicit DatasetInTurns(Dataset dataset) : dataset_(std::make_shared<Dataset>(std::move(dataset))) {}

  typename Dataset::BatchType get_batch(const SampleIndices& indices) {
    const std::scoped_lock lock(*turn_);
    return dataset_->get_batch(indices);
  }

 private:
  std::shared_ptr<Dataset> dataset_;
  std::shared_ptr<std::mutex> turn_ = std::make_shared<std::mutex>();
};

template <class Dataset>
using CopyableDataset = std::conditional_t<std::is_copy_constructible_v<Dataset>, Dataset, DatasetInTurns<Dataset>>;

struct SubsetAccess {
  /// A subset of the same dataset as `other`.
  template <class Part>
  static Part sibling(Part other, SampleIndices indices) {
    other.indices_ = std::make_shared<SampleIndices>(std::move(indices));
    return other;
  }
};

}  // namespace detail

/// Some of a dataset's samples, as `random_split` returns them. `map(transform)` takes whole batches.
template <class Dataset>
class Subset : public detail::MappableDataset<Subset<Dataset>, typename Dataset::BatchType> {
 public:
  Subset(Dataset dataset, std::vector<std::size_t> indices)
      : dataset_(std::move(dataset)), indices_(std::make_shared<detail::SampleIndices>(std::move(indices))) {}

  typename Dataset::BatchType get_batch(c10::ArrayRef<std::size_t> positions) override {
    return dataset_.get_batch(detail::look_up(*indices_, positions));
  }

  [[nodiscard]] std::optional<std::size_t> size() const override { return indices_->size(); }

  /// Where its samples are in the whole dataset.
  [[nodiscard]] const std::vector<std::size_t>& indices() const { return *indices_; }

 private:
  friend struct detail::SubsetAccess;

  detail::CopyableDataset<Dataset> dataset_;
  std::shared_ptr<const detail::SampleIndices> indices_;
};

/// Deals a dataset's samples out to parts, by fractions that sum to 1 or by counts that sum to its size:
/// `auto [train, held_out] = random_split(dataset, {0.9, 0.1}, seed)`. The parts depend on the size, the shares and
/// `seed` alone, so every rank and every run gets the same ones.
template <class Dataset, class Share, std::size_t N>
  requires std::is_arithmetic_v<Share>
[[nodiscard]] std::array<Subset<Dataset>, N> random_split(Dataset dataset, const Share (&shares)[N],
                                                          std::uint64_t seed) {
  static_assert(!detail::kIsStream<Dataset>,
                "random_split picks samples by index, which a stream does not have. Give each part its own stream.");
  auto parts =
      detail::split_indices(dataset.size(), std::vector<double>(shares, shares + N), std::floating_point<Share>, seed);
  const Subset<Dataset> empty(std::move(dataset), {});
  return [&]<std::size_t... I>(std::index_sequence<I...>) {
    return std::array<Subset<Dataset>, N>{detail::SubsetAccess::sibling(empty, std::move(parts[I]))...};
  }(std::make_index_sequence<N>());
}

}  // namespace heddle
