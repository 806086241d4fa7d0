#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace heddle::testing {

/// Registers "hostdev", a PrivateUse1 accelerator with four devices whose memory is the host's and whose kernels are
/// the CPU's. It behaves as a GPU does where that can hide a bug: mixing devices throws, each stream is a thread that
/// runs late, freed memory is spoiled at once in its stream's order, collectives are kernels, and graphs
/// replay the addresses and numbers that they captured.
///
/// With HOSTDEV_VISIBLE_DEVICE=N there is one device, which is the Nth of the host.
///
/// Idempotent and permanent. Call it before the process's first backward pass, when autograd counts the devices.
void register_host_device();

namespace host_device {

inline constexpr std::size_t kCapacity = std::size_t{1} << 30;

/// How often the host has waited for the device.
std::int64_t synchronisations();
/// How many kernels and copies have been given to streams other than a default one.
std::int64_t side_stream_launches();
std::int64_t graph_replays();
/// How often a thread has done something that, under CUDA, would have started a context on that device.
std::int64_t context_uses(int device);

/// One call of the stand-in for NCCL.
struct Message {
  std::string collective;
  /// Of the whole tensor.
  std::size_t bytes;
};
/// Those since the last call.
std::vector<Message> take_messages();
/// Keeps the current stream busy.
void stall(std::chrono::milliseconds time);
/// Waits for every stream.
void finish();

struct Faults {
  /// Before each kernel, on top of the delays that are always injected now and then.
  std::chrono::microseconds default_stream_delay{0};
  std::chrono::microseconds side_stream_delay{0};
  /// As if the code had left those event waits out.
  bool default_stream_ignores_events = false;
  bool side_streams_ignore_events = false;
  /// This rank's collectives hang that long when they connect, and then fail.
  std::chrono::milliseconds connection_hangs{0};
};

/// Applies them for its lifetime.
class FaultScope {
 public:
  explicit FaultScope(const Faults& faults);
  ~FaultScope();
  FaultScope(const FaultScope&) = delete;
  FaultScope& operator=(const FaultScope&) = delete;
};

}  // namespace host_device
}  // namespace heddle::testing
