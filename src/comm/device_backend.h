#pragma once

#include <functional>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "comm/comm_context.h"
#include "comm/wait_policy.h"

namespace heddle {

/// Takes a device's tensors and works in the order of its current stream, as NCCL does. Without one, they travel
/// through host memory.
struct DeviceBackend {
  std::string name;
  /// A text that two ranks have in common exactly if the backend would refuse them for sharing a device, or none.
  std::function<std::string(c10::Device)> identity_of;
  /// Called on the program's thread before `connect`. Only its first call may change anything.
  std::function<void(const CommContext&)> prepare;
  /// Connects `members[rank]`, on a thread that may be left behind. `policy` is good for as long as the process lives.
  std::function<c10::intrusive_ptr<c10d::Backend>(const CommContext& context, const std::string& name,
                                                  const std::vector<int>& members, int rank, const WaitPolicy& policy)>
      connect;
};

/// Set it before `launch`.
std::optional<DeviceBackend>& device_backend_of(c10::DeviceType type);

/// Empty unless the build has NCCL. CMake picks nccl/present.cpp or nccl/absent.cpp.
std::optional<DeviceBackend> nccl_backend();

/// "NCCL on interface ib0"
std::string describe_device_backend(const CommContext& context);

/// Connects `members[rank]` and tries the connection, within the context's timeout. Returns once all members have.
/// `policy` watches that wait.
c10::intrusive_ptr<c10d::Backend> connect_device_backend(const CommContext& context, const std::string& name,
                                                         const std::vector<int>& members, int rank,
                                                         const WaitPolicy& policy);

}  // namespace heddle
