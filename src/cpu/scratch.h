#pragma once

#include <c10/core/CPUAllocator.h>

#include <cstdint>

namespace heddle {

/// Uninitialised memory from the tensors' allocator, which aligns and caches it.
template <class T>
class Scratch {
 public:
  explicit Scratch(std::int64_t count) : memory_(c10::GetCPUAllocator()->allocate(count * sizeof(T))) {}
  [[nodiscard]] T* data() const { return static_cast<T*>(memory_.get()); }

 private:
  c10::DataPtr memory_;
};

}  // namespace heddle
