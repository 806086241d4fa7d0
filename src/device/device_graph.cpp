#include "device/device_graph.h"

#include <c10/core/StreamGuard.h>

#include <array>

#include "compat/device_backends.h"
#include "device/stream.h"

namespace heddle {

MakeDeviceGraphPool& device_graph_pool_of(c10::DeviceType type) {
  static auto makers = [] {
    std::array<MakeDeviceGraphPool, c10::COMPILE_TIME_MAX_DEVICE_TYPES> all;
    all[static_cast<std::size_t>(c10::kCUDA)] = cuda_graph_pool();
    return all;
  }();
  return makers.at(static_cast<std::size_t>(type));
}

void DeviceGraphPools::Entry::aside(c10::function_ref<void()> work) const {
  const c10::Stream current = device_interface(stream.device_type()).getStream(stream.device());
  Event(stream.device()).await(stream);
  const c10::StreamGuard guard(stream);
  try {
    work();
  } catch (...) {
    Event(stream.device()).await(current);
    throw;
  }
  Event(stream.device()).await(current);
}

const DeviceGraphPools::Entry* DeviceGraphPools::find(c10::Device device) {
  const MakeDeviceGraphPool& make = device_graph_pool_of(device.type());
  if (!make) return nullptr;
  auto found = entries_.find(device);
  // Not a `side_stream`: those come from a small set, and another thread may be given the same one during a capture.
  if (found == entries_.end())
    found =
        entries_.emplace(device, Entry{make(), device_interface(device.type()).getNewStream(device), announce_}).first;
  return &found->second;
}

}  // namespace heddle
