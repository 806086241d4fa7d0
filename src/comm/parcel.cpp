#include "comm/parcel.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <vector>

namespace heddle {

at::Tensor joined(std::span<const at::Tensor> tensors, int rows) {
  if (tensors.size() == 1) return tensors[0];
  std::vector<at::Tensor> blocks;
  for (const at::Tensor& tensor : tensors) blocks.push_back(tensor.view({rows, tensor.numel() / rows}));
  return at::cat(blocks, 1).view(-1);
}

at::Tensor space_for_joined(std::span<const at::Tensor> tensors, c10::Device device) {
  if (tensors.size() == 1) return tensors[0];
  std::int64_t total = 0;
  for (const at::Tensor& tensor : tensors) total += tensor.numel();
  return at::empty({total}, tensors[0].options().device(device));
}

void split(const at::Tensor& joined, std::span<const at::Tensor> tensors, int rows) {
  if (tensors.size() == 1) return;
  const at::Tensor blocks = joined.view({rows, joined.numel() / rows});
  std::int64_t start = 0;
  for (const at::Tensor& tensor : tensors) {
    const std::int64_t width = tensor.numel() / rows;
    tensor.view({rows, width}).copy_(blocks.narrow(1, start, width));
    start += width;
  }
}

}  // namespace heddle
