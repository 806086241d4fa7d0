// On small maps, oneDNN spends more time reordering a convolution's weights than using them. As matrix products,
// weights and their gradients stay where they are, and the far smaller activations are rearranged.

#include <ATen/ops/convolution_backward_ops.h>
#include <ATen/ops/convolution_ops.h>

#include "cpu/kernels.h"
#include "cpu/patches.h"
#include "cpu/reroute.h"

namespace heddle {
namespace {

using Sizes = c10::SymIntArrayRef;

// Measured from 1 to 256 samples and 16 to 256 channels, with AVX2 and AVX-512, in fp32 and bf16.
constexpr std::int64_t kMostColumns = 512;

bool pays_forward(const Patches& patches) {
  return patches.positions() <= 4 && patches.samples * patches.positions() * patches.taps() <= kMostColumns;
}

bool pays_backward(const Patches& patches) {
  const std::int64_t most_positions = is_in_use(Tuning::kProducts) && patches.samples >= 4 ? 16 : 4;
  return patches.positions() <= most_positions && patches.samples * patches.positions() <= kMostColumns;
}

/// Empty unless this is a valid 2-D convolution of one group.
std::optional<Patches> patches_of(const at::Tensor& input, const at::Tensor& weight, Sizes stride, Sizes padding,
                                  Sizes dilation, bool is_transposed, const c10::SymInt& groups) {
  const c10::ScalarType dtype = input.scalar_type();
  if (is_transposed || groups != 1 || !is_plain_stack_of_maps(input) || !is_plain_stack_of_maps(weight) ||
      (dtype != at::kFloat && dtype != at::kBFloat16) || weight.scalar_type() != dtype ||
      weight.size(1) != input.size(1)) {
    return std::nullopt;
  }
  for (const Sizes each : {stride, padding, dilation}) {
    if (each.size() != 1 && each.size() != 2) return std::nullopt;
  }
  const auto pair = [](Sizes sizes) { return Patches::Pair{sizes.front().expect_int(), sizes.back().expect_int()}; };
  Patches patches{{.samples = input.size(0),
                   .channels = input.size(1),
                   .input = {input.size(2), input.size(3)},
                   .kernel = {weight.size(2), weight.size(3)},
                   .stride = pair(stride),
                   .padding = pair(padding),
                   .dilation = pair(dilation)}};
  return patches.find_output() ? std::optional(patches) : std::nullopt;
}

std::optional<at::Tensor> forward(const at::Tensor& input, const at::Tensor& weight,
                                  const std::optional<at::Tensor>& bias, Sizes stride, Sizes padding, Sizes dilation,
                                  bool is_transposed, Sizes /*output_padding*/, const c10::SymInt& groups) {
  const auto patches = patches_of(input, weight, stride, padding, dilation, is_transposed, groups);
  if (!patches || !pays_forward(*patches)) return std::nullopt;
  const std::int64_t outputs = weight.size(0);
  if (is_given(bias) && (!bias->sizes().equals({outputs}) || bias->dtype() != input.dtype())) return std::nullopt;
  const at::Tensor planes = weight.view({outputs, -1}).mm(patches->gather(input));
  if (is_given(bias)) planes.add_(bias->unsqueeze(1));
  return transposed(planes, planes.numel() / patches->samples,
                    {patches->samples, outputs, patches->output[0], patches->output[1]});
}

std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor>> backward(
    const at::Tensor& gradient, const at::Tensor& input, const at::Tensor& weight,
    at::OptionalSymIntArrayRef /*bias_sizes*/, Sizes stride, Sizes padding, Sizes dilation, bool is_transposed,
    Sizes /*output_padding*/, const c10::SymInt& groups, std::array<bool, 3> wanted) {
  const auto patches = patches_of(input, weight, stride, padding, dilation, is_transposed, groups);
  if (!patches || !pays_backward(*patches)) return std::nullopt;
  const std::int64_t outputs = weight.size(0);
  if (gradient.dtype() != input.dtype() ||
      !gradient.sizes().equals({patches->samples, outputs, patches->output[0], patches->output[1]})) {
    return std::nullopt;
  }
  const at::Tensor planes = transposed(gradient.contiguous(), patches->samples, {outputs, gradient.numel() / outputs});
  return std::tuple(wanted[0] ? patches->scatter(weight.view({outputs, -1}).t().mm(planes)) : at::Tensor(),
                    wanted[1] ? planes.mm(patches->gather(input).t()).view(weight.sizes()) : at::Tensor(),
                    wanted[2] ? planes.sum(1) : at::Tensor());
}

}  // namespace

void reroute_convolution() {
  reroute<aten_ops::convolution, Tuning::kConvolution, &forward>();
  reroute<aten_ops::convolution_backward, Tuning::kConvolution, &backward>();
}

}  // namespace heddle
