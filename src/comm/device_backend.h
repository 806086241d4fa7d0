#pragma once

#include <functional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "comm/comm_context.h"
#include "comm/wait_policy.h"

namespace heddle {

/// Connects `members[rank]` to a backend that takes a device's tensors and works in the order of its current stream,
/// as NCCL does. Without one, they travel through host memory.
using ConnectDevices = std::function<c10::intrusive_ptr<c10d::Backend>(
    const CommContext& context, const std::string& name, const std::vector<int>& members, int rank,
    const WaitPolicy& policy)>;

/// Empty if there is none for that type. Set it before `launch`.
ConnectDevices& device_backend_of(c10::DeviceType type);

/// Empty unless the build has NCCL. CMake picks nccl/present.cpp or nccl/absent.cpp.
ConnectDevices nccl_backend();

}  // namespace heddle
