#pragma once

#include <functional>
#include <future>
#include <mutex>
#include <utility>
#include <vector>

namespace heddle {

/// The device backends of a job whose ranks are threads. No process ends with such a job, so they must be aborted: to
/// free them, and to end any kernel that waits for a rank which has failed. Thread-safe.
class DeviceConnections {
 public:
  void add(std::function<void()> abort) {
    const std::scoped_lock lock(mutex_);
    aborts_.push_back(std::move(abort));
  }

  /// Aborts those that were added since the last call, and throws the first error.
  void abort_all() {
    std::unique_lock lock(mutex_);
    const std::vector<std::function<void()>> aborts = std::exchange(aborts_, {});
    lock.unlock();
    // All at once, because NCCL's abort of one rank may wait for that of another.
    std::vector<std::future<void>> under_way;
    under_way.reserve(aborts.size());
    for (const auto& abort : aborts) under_way.push_back(std::async(std::launch::async, abort));
    for (std::future<void>& each : under_way) each.get();
  }

 private:
  std::mutex mutex_;
  std::vector<std::function<void()>> aborts_;
};

}  // namespace heddle
