#include "parallel/sparse_gradients.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sparse_coo_tensor.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <torch/nn/modules/embedding.h>

#include <vector>

#include "compat/tensor.h"

namespace heddle {
namespace {

template <class Table>
void note_if_sparse(const torch::nn::Module& module, TensorSet& tables) {
  const auto* table = dynamic_cast<const Table*>(&module);
  if (table != nullptr && table->options.sparse()) tables.insert(identity_of(table->weight));
}

/// Joins the ranks' rows, of which rank `r` has `counts[r]`. `own` may be undefined if this rank has none.
at::Tensor join_rows(Group& group, const at::Tensor& own, const at::Tensor& counts, c10::IntArrayRef row_sizes,
                     const at::TensorOptions& options) {
  std::vector<std::int64_t> sizes = {group.size(), counts.max().item<std::int64_t>()};
  sizes.insert(sizes.end(), row_sizes.begin(), row_sizes.end());
  const at::Tensor padded = at::zeros(c10::IntArrayRef(sizes).slice(1), options);
  if (own.defined()) padded.narrow(0, 0, own.size(0)).copy_(own);
  const at::Tensor all = at::empty(sizes, options);
  group.all_gather(all, padded);
  std::vector<at::Tensor> parts(group.size());
  for (int rank = 0; rank < group.size(); ++rank)
    parts[rank] = all[rank].narrow(0, 0, counts[rank].item<std::int64_t>());
  return at::cat(parts);
}

}  // namespace

void expect_sparse_gradients(const torch::nn::Module& model, std::span<Parameter> parameters) {
  TensorSet tables;
  model.apply([&](const torch::nn::Module& module) {
    note_if_sparse<torch::nn::EmbeddingImpl>(module, tables);
    note_if_sparse<torch::nn::EmbeddingBagImpl>(module, tables);
  });
  for (Parameter& parameter : parameters)
    parameter.expects_sparse_gradient = tables.contains(identity_of(parameter.tensor));
}

at::Tensor average_sparse_gradient(Group& group, const Parameter& parameter, const at::Tensor& own) {
  const at::NoGradGuard no_grad;
  const auto gather_number = [&](std::int64_t number) {
    at::Tensor all = at::empty({group.size()}, at::kLong);
    group.all_gather(all, at::tensor(number));
    return all;
  };
  // An embedding's gradient has whole rows, and that of `gather` single elements. Ranks may have one of each.
  const auto dims = gather_number(own.defined() ? own.sparse_dim() : 0).max().item<std::int64_t>();
  at::Tensor rows;
  if (own.defined()) rows = own.sparse_dim() == dims ? own.coalesce() : own.to_dense().to_sparse(dims);
  const at::Tensor counts = gather_number(rows.defined() ? rows._nnz() : 0);

  const at::TensorOptions options = parameter.tensor.options();
  const c10::IntArrayRef sizes = parameter.sizes;
  const at::Tensor indices =
      join_rows(group, rows.defined() ? rows.indices().t() : rows, counts, {dims}, options.dtype(at::kLong));
  const at::Tensor values = join_rows(group, rows.defined() ? rows.values() : rows, counts, sizes.slice(dims), options);
  return at::sparse_coo_tensor(indices.t(), values.div_(group.size()), sizes, options.layout(at::kSparse)).coalesce();
}

}  // namespace heddle
