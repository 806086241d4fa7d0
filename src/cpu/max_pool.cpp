// LibTorch's max-pooling of contiguous maps branches on every value. Heddle's kernel takes its place.

#include <ATen/core/Tensor.h>
#include <ATen/ops/max_pool2d_with_indices_ops.h>

#include <array>

#include "compat/tensor.h"
#include "cpu/kernels.h"
#include "cpu/max_pool_kernel.h"
#include "cpu/reroute.h"

namespace heddle {
namespace {

std::optional<std::tuple<at::Tensor, at::Tensor>> max_pool(const at::Tensor& input, c10::IntArrayRef kernel,
                                                           c10::IntArrayRef stride, c10::IntArrayRef padding,
                                                           c10::IntArrayRef dilation, bool rounds_up) {
  if (rounds_up || !is_plain_stack_of_maps(input) || input.scalar_type() != at::kFloat) return std::nullopt;
  const auto shape = pooling_windows(input.sizes(), kernel, stride, padding, dilation);
  if (!shape || !suits_planes(*shape)) return std::nullopt;
  const std::array sizes = {shape->samples, shape->channels, shape->output[0], shape->output[1]};
  const at::Tensor output = empty_on_cpu(sizes, at::kFloat);
  const at::Tensor indices = empty_on_cpu(sizes, at::kLong);
  max_pool_planes(*shape, input.const_data_ptr<float>(), output.mutable_data_ptr<float>(),
                  indices.mutable_data_ptr<std::int64_t>());
  return std::tuple(output, indices);
}

}  // namespace

void reroute_max_pool() { reroute<aten_ops::max_pool2d_with_indices, Tuning::kMaxPool, &max_pool>(); }

}  // namespace heddle
