#pragma once

#include <heddle/detail/leaves.h>
#include <heddle/detail/mappable_dataset.h>
#include <torch/data/example.h>

#include <cstddef>
#include <optional>
#include <utility>

namespace heddle {
namespace detail {

/// The size that the tensors among `samples` share in their first dimension. Throws a `UsageError` if there is none.
std::size_t count_rows(const Leaves& samples);
at::Tensor index_of_rows(c10::ArrayRef<std::size_t> rows);
at::Tensor select_rows(const at::Tensor& tensor, const at::Tensor& index);

}  // namespace detail

/// A dataset whose sample `i` is row `i` of every tensor in a tensor tree. A batch is a tree of the same type, so it
/// needs no `Stack`; what is not one of the tree's tensors comes whole with every batch. Copies share the tensors.
/// `map(transform)` takes whole batches.
template <class Batch = torch::data::Example<>>
class TensorDataset : public detail::MappableDataset<TensorDataset<Batch>, Batch> {
 public:
  /// Throws a `UsageError` unless the tensors have the same number of rows.
  explicit TensorDataset(Batch samples) : samples_(std::move(samples)) {
    detail::LeafReader reader;
    detail::visit_leaves(samples_, reader);
    size_ = detail::count_rows(reader.leaves);
  }

  /// Gives batches with `data` and `target`.
  template <detail::ExampleLike Pair = Batch>
  TensorDataset(typename Pair::DataType data, typename Pair::TargetType target)
      : TensorDataset(Batch(std::move(data), std::move(target))) {}

  Batch get_batch(c10::ArrayRef<std::size_t> indices) override {
    const at::Tensor index = detail::index_of_rows(indices);
    return detail::map_tensors(samples_, [&](const at::Tensor& tensor) { return detail::select_rows(tensor, index); });
  }

  [[nodiscard]] std::optional<std::size_t> size() const override { return size_; }

 private:
  Batch samples_;
  std::size_t size_;
};

template <class Data, class Target>
TensorDataset(Data, Target) -> TensorDataset<torch::data::Example<Data, Target>>;

}  // namespace heddle
