#include "device/memory.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <heddle/error.h>

#include <algorithm>
#include <iomanip>

#include "base/text.h"
#include "compat/device_backends.h"
#include "cpu/allocator.h"
#include "os/platform.h"

namespace heddle {
namespace {

constexpr std::string_view kRemedies =
    "To need less, in this order:\n"
    "  1. a smaller batch, with fabric.backward(loss, {.sync = false}) to accumulate;\n"
    "  2. mixed precision: .precision = \"bf16-mixed\";\n"
    "  3. heddle::recompute on the model's blocks;\n"
    "  4. sharding over several devices: .strategy = \"zero2\" or \"fsdp\";\n"
    "  5. offload to the host: .strategy = \"fsdp_cpu_offload\".";

c10::DeviceAllocator* allocator_of(c10::Device device) {
  return dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
}

Memory host_memory() {
  const platform::HostMemory process = platform::host_memory();
  const TensorBytes tensors = host_tensor_bytes().value_or(TensorBytes{process.resident, process.peak_resident});
  return {tensors.now, tensors.peak, process.resident, process.total};
}

/// MPS does not track a peak, so this is the most that was seen when asked.
std::size_t mps_peak = 0;

Memory mps_memory() {
  const auto& mps = mps_interface();
  const std::size_t allocated = mps.getCurrentAllocatedMemory();
  return {allocated, mps_peak = std::max(mps_peak, allocated), mps.getDriverAllocatedMemory(),
          mps.getRecommendedMaxMemory()};
}

}  // namespace

bool keeps_memory_figures(c10::Device device) {
  return device.is_cpu() || device.is_mps() || allocator_of(device) != nullptr;
}

Memory memory_of(c10::Device device) {
  if (device.is_cpu()) return host_memory();
  if (device.is_mps()) return mps_memory();
  c10::DeviceAllocator* allocator = allocator_of(device);
  if (allocator == nullptr) throw UsageError(concat("[memory] The allocator of ", device, " keeps no figures."));
  const auto statistics = allocator->getDeviceStats(device.index());
  constexpr auto kAllPools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  return {static_cast<std::size_t>(statistics.allocated_bytes[kAllPools].current),
          static_cast<std::size_t>(statistics.allocated_bytes[kAllPools].peak),
          static_cast<std::size_t>(statistics.reserved_bytes[kAllPools].current),
          allocator->getMemoryInfo(device.index()).second};
}

void reset_peak_memory_of(c10::Device device) {
  if (device.is_cpu()) return reset_host_tensor_peak();
  if (device.is_mps()) {
    mps_peak = 0;
  } else if (c10::DeviceAllocator* allocator = allocator_of(device)) {
    allocator->resetPeakStats(device.index());
  }
}

void explain_if_out_of_memory(c10::Error& error, c10::Device device) {
  const std::string_view text = error.what_without_backtrace();
  const auto says = [&](std::string_view words) { return text.find(words) != std::string_view::npos; };
  const bool on_host = says("DefaultCPUAllocator:");
  const bool on_device = dynamic_cast<c10::OutOfMemoryError*>(&error) != nullptr || says("MPS backend out of memory");
  if ((!on_host && !on_device) || says(kRemedies)) return;
  if (on_host) device = c10::kCPU;
  std::string figures;
  try {
    figures = concat(": ", memory_of(device));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the remedies hold without them
  }
  error.add_context(concat("\n[memory] Out of memory on ", device, figures, ".\n", kRemedies));
}

std::ostream& operator<<(std::ostream& stream, const Memory& memory) {
  const auto mib = [](std::size_t bytes) {
    return concat(std::fixed, std::setprecision(1), static_cast<double>(bytes) / (1 << 20), " MiB");
  };
  return stream << mib(memory.allocated) << " allocated, " << mib(memory.peak) << " at the peak, "
                << mib(memory.reserved) << " reserved, of " << mib(memory.total);
}

}  // namespace heddle
