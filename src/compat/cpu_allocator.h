#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstddef>

/// What a replacement for LibTorch's CPU allocator needs from the original.
namespace heddle {

inline constexpr std::size_t kTensorAlignment = 64;
static_assert(kTensorAlignment % c10::gAlignment == 0, "LibTorch's kernels now expect a stricter alignment");

/// Memory that `std::free` can free. Throws LibTorch's own error if there is none.
inline void* allocate_as_libtorch(std::size_t bytes) { return c10::alloc_cpu(bytes); }
/// Frees a block from LibTorch's default allocator.
inline void free_as_libtorch(void* data) { c10::free_cpu(data); }

inline c10::Allocator* current_cpu_allocator() { return c10::GetCPUAllocator(); }
inline bool cpu_allocator_is_default() { return c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator(); }
inline void replace_cpu_allocator(c10::Allocator* allocator) { c10::SetCPUAllocator(allocator); }

}  // namespace heddle
