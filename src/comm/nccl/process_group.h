#pragma once

// LibTorch 2.16 replaced its NCCL backend with one of the same interface.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

namespace heddle {
using NcclGroup = c10d::ProcessGroupNCCL;
}  // namespace heddle

#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>

namespace heddle {
using NcclGroup = c10d::nccl2::ProcessGroupNCCL;
}  // namespace heddle

#endif
