#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace heddle {

/// From now on Heddle allocates CPU tensors, and counts their bytes. An allocator of the program's own is left alone.
void install_host_allocator();

/// Which freed blocks it keeps for reuse: at most 1 GiB of them, and a sixteenth of this process's share of the memory.
enum class HostCaching : std::uint8_t { kSmallBlocks, kAll };
void set_host_caching(HostCaching caching, int local_processes);
/// Gives the system the freed blocks that it has kept.
void trim_host_cache();

struct TensorBytes {
  std::size_t now;
  std::size_t peak;
};

/// Empty unless the allocator is installed.
std::optional<TensorBytes> host_tensor_bytes();
void reset_host_tensor_peak();

}  // namespace heddle
