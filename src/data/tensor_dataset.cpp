#include <heddle/error.h>
#include <heddle/tensor_dataset.h>

#include <algorithm>

#include "base/describe.h"
#include "base/text.h"
#include "compat/tensor.h"
#include "device/copy.h"

namespace heddle::detail {

std::size_t count_rows(const Leaves& samples) {
  const at::Tensor* first = nullptr;
  for (const Leaf& leaf : samples.values) {
    const auto* tensor = std::get_if<at::Tensor>(&leaf);
    if (tensor == nullptr) continue;
    if (tensor->dim() == 0) {
      throw UsageError("[TensorDataset] A tensor is a scalar. Each needs a first dimension, with a row per sample.");
    }
    if (first == nullptr) first = tensor;
    if (tensor->size(0) != first->size(0)) {
      throw UsageError(concat("[TensorDataset] The tensors ", describe(*first), " and ", describe(*tensor),
                              " differ in their first dimension. Each needs one row per sample."));
    }
  }
  if (first == nullptr) throw UsageError("[TensorDataset] It was given no tensor that is defined.");
  return first->size(0);
}

at::Tensor index_of_rows(c10::ArrayRef<std::size_t> rows) {
  // Not a view of `rows`: autograd or a device may read it later.
  at::Tensor index = empty_on_cpu({std::ssize(rows)}, at::kLong);
  std::ranges::copy(rows, index.mutable_data_ptr<std::int64_t>());
  return index;
}

at::Tensor select_rows(const at::Tensor& tensor, const at::Tensor& index) {
  return tensor.is_cpu() ? tensor.index_select(0, index) : tensor.index_select(0, upload(index, tensor.device()));
}

}  // namespace heddle::detail
