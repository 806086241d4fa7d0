#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace heddle {

class DeviceConnections;
class DeviceWatch;
class JobBoard;
class TaskList;
class ThreadGate;
class Timeline;

/// What carries data between the ranks of one host.
enum class HostBackend : std::uint8_t { kSharedMemory, kGloo };

/// What all the connections of one job have in common.
struct CommContext {
  /// Null in a job of one rank.
  std::shared_ptr<JobBoard> board = {};
  HostBackend host_backend = HostBackend::kSharedMemory;
  std::chrono::seconds timeout{};
  /// Empty: the one that has the board's address.
  std::string network_interface = {};
  /// What gradients are rounded to on the network.
  std::optional<c10::ScalarType> gradient_dtype = {};
  /// Set for a thread that the program's loop does not wait for. Its waits say nothing about where the rank is.
  bool in_background = false;
  c10::Device device = c10::kCPU;
  /// Whether that device's tensors take its own backend, such as NCCL, instead of a detour through host memory.
  bool uses_device_backend = false;
  /// Where that backend's sockets are, in the syntax of NCCL_SOCKET_IFNAME. Empty: wherever it likes.
  std::string device_interface = {};
  /// Null unless several ranks use that backend.
  std::shared_ptr<DeviceWatch> device_watch = {};
  /// Null where threads need not be kept apart.
  std::shared_ptr<ThreadGate> gate = {};
  /// Null unless the job is profiled.
  std::shared_ptr<Timeline> timeline = {};
  /// Both are null unless the ranks are threads. A process keeps its connections and its tasks until it exits.
  std::shared_ptr<DeviceConnections> device_connections = {};
  std::shared_ptr<TaskList> tasks = {};
};

}  // namespace heddle
