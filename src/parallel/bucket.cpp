#include "parallel/bucket.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/strides.h>
#include <heddle/error.h>

#include <algorithm>

#include "base/describe.h"
#include "base/text.h"

namespace heddle {
namespace {

constexpr std::int64_t kAlignment = 16;  // elements: every parameter and shard starts where vector loads are fastest

std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace

void copy_scaled(at::Tensor window, const at::Tensor& gradient, double scale) {
  // The overload for a number would go through a temporary.
  scale == 1 ? window.copy_(gradient) : at::mul_out(window, gradient, at::scalar_tensor(scale, at::kDouble));
}

Bucket::Bucket(std::vector<Parameter> parameters, c10::Device device, Shards shards, GradientListener& listener)
    : parameters_(std::move(parameters)),
      listener_(listener),
      options_(parameters_.front().tensor.options().device(device)),
      shards_(shards) {
  for (Parameter& parameter : parameters_) {
    const at::Tensor& tensor = parameter.tensor;
    parameter.bucket = this;
    parameter.offset = elements_;
    parameter.sizes = c10::DimVector(tensor.sizes());
    parameter.strides = tensor.is_non_overlapping_and_dense() ? c10::DimVector(tensor.strides())
                                                              : c10::contiguous_strides(tensor.sizes());
    elements_ += round_up(tensor.numel(), kAlignment);
    start_listening(parameter, listener);
  }
  elements_ = round_up(elements_, kAlignment * shards.count);
}

Bucket::~Bucket() {
  gradients.reset();  // both use the parameters
  weights.reset();
  for (const Parameter& parameter : parameters_) stop_listening(parameter);
}

Load Bucket::load() const {
  return {bytes(), shares_messages ? std::optional(static_cast<int>(options_.dtype().toScalarType())) : std::nullopt};
}

at::Tensor Bucket::window(const at::Tensor& flat, const Parameter& parameter) {
  // Not a view in autograd's eyes, because zero_grad detaches gradients in place.
  return flat.as_strided(parameter.sizes, parameter.strides, parameter.offset).variable_data();
}

at::Tensor Bucket::own_shard(const at::Tensor& flat) const {
  return flat.narrow(0, shards_.own * shard_elements(), shard_elements());
}

Bucket::Overlap Bucket::overlap(const Parameter& parameter) const {
  const std::int64_t shard_start = shards_.own * shard_elements();
  const std::int64_t start = std::max(parameter.offset, shard_start);
  const std::int64_t end =
      std::min(parameter.offset + c10::multiply_integers(parameter.sizes), shard_start + shard_elements());
  if (end <= start) return {0, 0, 0};
  return {start - parameter.offset, start - shard_start, end - start};
}

at::Tensor Bucket::piece(const at::Tensor& shard, const Parameter& parameter) const {
  const Overlap own = overlap(parameter);
  return shard.as_strided({own.length}, {1}, shard.storage_offset() + own.in_shard).variable_data();
}

at::Tensor Bucket::own_part(const at::Tensor& whole, const Parameter& parameter) const {
  at::Tensor laid_out = whole.is_sparse() ? whole.to_dense() : whole.variable_data();
  if (laid_out.strides() != c10::IntArrayRef(parameter.strides)) {
    laid_out = at::empty_strided(parameter.sizes, parameter.strides, laid_out.options()).copy_(laid_out);
  }
  const Overlap own = overlap(parameter);
  return laid_out.as_strided({own.length}, {1}, laid_out.storage_offset() + own.in_parameter).variable_data();
}

void Bucket::require_like(const Parameter& parameter, const at::Tensor& tensor) const {
  const c10::IntArrayRef sizes = parameter.sizes;
  if (tensor.sizes() == sizes && tensor.dtype() == options_.dtype() && tensor.device() == options_.device()) return;
  throw UsageError(concat("[setup] Parameter \"", parameter.name, "\" was ", options_.dtype().toScalarType(), sizes,
                          " on ", options_.device(), " at setup and is now ", describe(tensor), " on ", tensor.device(),
                          ". Change a model before setup, not after."));
}

bool Bucket::has_sparse_gradient(const Parameter& parameter) const {
  return parameter.tensor.grad().is_sparse() && gradients->leaves_sparse_gradients();
}

void Bucket::take_gradient(Parameter& parameter) const {
  at::Tensor& gradient = parameter.tensor.mutable_grad();
  if (!gradient.defined() || has_sparse_gradient(parameter)) return;
  require_like(parameter, gradient);
  const at::NoGradGuard no_grad;
  gradients->take(parameter, gradient);
  gradient.reset();
}

void Bucket::take_all_gradients() {
  for (Parameter& parameter : parameters_) take_gradient(parameter);
}

}  // namespace heddle
