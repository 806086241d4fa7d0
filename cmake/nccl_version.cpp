// Prints the version of nccl.h that LibTorch was compiled with. LibTorch's own declaration needs that header.
#include <cstdint>
#include <cstdio>

namespace torch::cuda::nccl {
std::uint64_t version();
}

int main() {
  const std::uint64_t version = torch::cuda::nccl::version();
  std::printf("%d.%d", static_cast<int>(version >> 32), static_cast<int>((version >> 16) & 0xffff));
}
