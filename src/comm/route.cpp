#include "comm/route.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_real.h>

#include <array>

namespace heddle {
namespace {

using Tensors = std::vector<at::Tensor>;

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

void Route::all_reduce(std::span<const at::Tensor> tensors, Reduce op) const {
  Tensors results;
  Tensors values;
  for (const at::Tensor& tensor : tensors) {
    values.push_back(real_view(results.emplace_back(values_for(*this, tensor)).variable_data()));
  }
  finish(values.size() == 1 ? backend.allreduce(values, blocking<c10d::AllreduceOptions>(op))
                            : backend.allreduce_coalesced(values, blocking<c10d::AllreduceCoalescedOptions>(op)));
  for (std::size_t i = 0; i < tensors.size(); ++i) write_back(tensors[i], results[i]);
}

void Route::reduce_scatter(std::span<const Parcel> parcels, Reduce op) const {
  Tensors results;
  Tensors outputs;
  Tensors inputs;
  for (const Parcel& parcel : parcels) {
    outputs.push_back(real_view(results.emplace_back(space_for(*this, parcel.own))).view(-1));
    inputs.push_back(real_view(values_for(*this, parcel.all)).view(-1));
  }
  const auto options = blocking<c10d::ReduceScatterOptions>(op);
  finish(inputs.size() == 1 ? backend._reduce_scatter_base(outputs[0], inputs[0], options)
                            : backend.reduce_scatter_tensor_coalesced(outputs, inputs, options));
  for (std::size_t i = 0; i < parcels.size(); ++i) write_back(parcels[i].own, results[i]);
}

void Route::all_gather(std::span<const Parcel> parcels) const {
  std::vector<Parcel> placed;  // the views of bytes may own nothing
  Tensors outputs;
  Tensors inputs;
  for (const Parcel& parcel : parcels) {
    placed.push_back({space_for(*this, parcel.all), values_for(*this, parcel.own)});
    outputs.push_back(byte_view(placed.back().all));
    inputs.push_back(byte_view(placed.back().own));
  }
  const auto options = blocking<c10d::AllgatherOptions>();
  finish(inputs.size() == 1 ? backend._allgather_base(outputs[0], inputs[0], options)
                            : backend.allgather_into_tensor_coalesced(outputs, inputs, options));
  for (std::size_t i = 0; i < parcels.size(); ++i) write_back(parcels[i].all, placed[i].all);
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
