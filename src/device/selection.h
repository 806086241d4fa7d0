#pragma once

#include <c10/core/Device.h>
#include <heddle/options.h>

#include <string>
#include <vector>

namespace heddle {

/// "cpu, cuda x 8"
std::string list_devices();

/// The device of each local rank. Throws if this machine lacks any: there is no fallback.
std::vector<c10::Device> select_devices(Accelerator accelerator, const Devices& devices, int ranks_per_device = 1);

/// Makes `device` the calling thread's current one.
void make_current(c10::Device device);

/// The same for a thread of Heddle's, which must call it first: even destroying an event starts a context on the
/// current device, which is the first GPU by default. A device that has failed says so at its next use.
void adopt_device(c10::Device device) noexcept;

/// Starts the device, and makes it current.
void prepare_device(c10::Device device);

/// Seeds the calling thread's default generators of the CPU and of `device`.
void seed_generators(c10::Device device, std::uint64_t seed);

}  // namespace heddle
