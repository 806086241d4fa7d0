#pragma once

#include <c10/core/Stream.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>

namespace heddle {

/// Kernels that were captured with their addresses and numbers, and that one call launches again.
class DeviceGraph {
 public:
  virtual ~DeviceGraph() = default;
  /// On the current stream. Draws from the default generator go on from where it now is.
  virtual void replay() = 0;
};

/// Makes graphs that share their memory, and so must not run at the same time.
class DeviceGraphPool {
 public:
  virtual ~DeviceGraphPool() = default;
  /// Runs nothing that `work` launches on the current stream, which must not be a default one. What `work` allocates
  /// stays in the pool while the graph lives, for later captures to use once it has been freed.
  virtual std::shared_ptr<DeviceGraph> capture(c10::function_ref<void()> work) = 0;
};

using MakeDeviceGraphPool = std::function<std::shared_ptr<DeviceGraphPool>()>;

/// Empty if that type has no graphs. Set it before `launch`.
MakeDeviceGraphPool& device_graph_pool_of(c10::DeviceType type);

/// Empty unless the build has CUDA's headers. CMake picks cuda_graph/present.cpp or cuda_graph/absent.cpp.
MakeDeviceGraphPool cuda_graph_pool();

/// A pool for each device, and the stream on which it captures.
class DeviceGraphPools {
 public:
  /// Takes the reason why graphs will not be used after all.
  using Announce = std::function<void(const std::string&)>;

  struct Entry {
    std::shared_ptr<DeviceGraphPool> pool;
    c10::Stream stream;
    Announce announce;

    /// Runs `work` on that stream, in its place among the current stream's work.
    void aside(c10::function_ref<void()> work) const;
  };

  explicit DeviceGraphPools(Announce announce) : announce_(std::move(announce)) {}

  /// Null if the device has no graphs.
  const Entry* find(c10::Device device);

 private:
  Announce announce_;
  std::unordered_map<c10::Device, Entry> entries_;
};

}  // namespace heddle
