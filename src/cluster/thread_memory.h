#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "os/shared_memory.h"

namespace heddle {

/// Where ranks that are threads of one process find the memory of their groups. Thread-safe.
class ThreadMemory {
 public:
  /// The first rank to ask makes it. It lives for as long as some rank holds it.
  std::shared_ptr<SharedMemory> find_or_make(const std::string& name, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<SharedMemory> memory = by_name_[name].lock();
    if (!memory) by_name_[name] = memory = SharedMemory::create_private(bytes);
    return memory;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<SharedMemory>> by_name_;
};

}  // namespace heddle
