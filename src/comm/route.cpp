#include "comm/route.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_real.h>

#include <array>

namespace heddle {
namespace {

/// Not asynchronous: NCCL then runs on the current stream, where the rules for any kernel's memory hold.
template <class Options>
Options blocking() {
  Options options;
  options.asyncOp = false;
  return options;
}

template <class Options>
Options blocking(Reduce op) {
  using Op = c10d::ReduceOp;
  auto options = blocking<Options>();
  options.reduceOp = std::array{Op::SUM, Op::AVG, Op::MIN, Op::MAX}.at(static_cast<std::size_t>(op));
  return options;
}

void finish(const c10::intrusive_ptr<c10d::Work>& work) {
  if (work) work->wait();  // NCCL gives none
}

at::Tensor real_view(const at::Tensor& tensor) { return tensor.is_complex() ? at::view_as_real(tensor) : tensor; }

/// Lets a backend move dtypes that it does not know.
at::Tensor byte_view(const at::Tensor& tensor) {
  if (!tensor.is_cpu()) return tensor.variable_data().view(-1).view(at::kByte);
  return at::from_blob(tensor.data_ptr(), {static_cast<std::int64_t>(tensor.nbytes())}, at::kByte);
}

c10::ScalarType dtype_on(const Route& route, const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat ? route.rounding.value_or(at::kFloat) : tensor.scalar_type();
}

bool suits(const Route& route, const at::Tensor& tensor) {
  return tensor.device() == route.device && tensor.scalar_type() == dtype_on(route, tensor);
}

at::Tensor values_for(const Route& route, const at::Tensor& tensor) {
  return suits(route, tensor) ? tensor : tensor.to(route.device, dtype_on(route, tensor));
}

at::Tensor space_for(const Route& route, const at::Tensor& tensor) {
  return suits(route, tensor) ? tensor
                              : at::empty(tensor.sizes(), at::device(route.device).dtype(dtype_on(route, tensor)));
}

void write_back(const at::Tensor& tensor, const at::Tensor& result) {
  if (!result.is_same(tensor)) tensor.copy_(result);
}

}  // namespace

void Route::all_reduce(const at::Tensor& tensor, Reduce op) const {
  const at::Tensor result = values_for(*this, tensor);
  std::vector<at::Tensor> values = {real_view(result.variable_data())};
  finish(backend.allreduce(values, blocking<c10d::AllreduceOptions>(op)));
  write_back(tensor, result);
}

void Route::reduce_scatter(const at::Tensor& own, const at::Tensor& all, Reduce op) const {
  const at::Tensor result = space_for(*this, own);
  at::Tensor output = real_view(result).view(-1);
  at::Tensor input = real_view(values_for(*this, all)).view(-1);
  finish(backend._reduce_scatter_base(output, input, blocking<c10d::ReduceScatterOptions>(op)));
  write_back(own, result);
}

void Route::all_gather(const at::Tensor& all, const at::Tensor& own) const {
  const at::Tensor result = space_for(*this, all);
  const at::Tensor values = values_for(*this, own);
  at::Tensor output = byte_view(result);
  at::Tensor input = byte_view(values);
  finish(backend._allgather_base(output, input, blocking<c10d::AllgatherOptions>()));
  write_back(all, result);
}

void Route::broadcast(const at::Tensor& tensor, int source) const {
  const bool sends = backend.getRank() == source;
  const at::Tensor result = sends ? values_for(*this, tensor) : space_for(*this, tensor);
  std::vector<at::Tensor> values = {byte_view(result)};
  auto options = blocking<c10d::BroadcastOptions>();
  options.rootRank = source;
  finish(backend.broadcast(values, options));
  if (!sends) write_back(tensor, result);
}

}  // namespace heddle
