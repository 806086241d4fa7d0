#pragma once

#include <c10/core/Device.h>

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "cluster/job_board.h"
#include "comm/call.h"
#include "device/stream.h"

namespace heddle {

/// Warns of a transfer that a device does not finish. The host only queues those, and may then be stuck anywhere, as
/// in `.item()`, so no wait of Heddle's would notice. Thread-safe.
class DeviceWatch {
 public:
  DeviceWatch(JobBoard& board, c10::Device device);
  ~DeviceWatch();
  DeviceWatch(const DeviceWatch&) = delete;
  DeviceWatch& operator=(const DeviceWatch&) = delete;

  /// For a transfer that has just been queued on the current stream.
  void add(const Call& call);

 private:
  struct Queued {
    Event end;
    Call call;
  };

  void run();
  void warn(const Call& call) const;

  JobBoard& board_;
  c10::Device device_;
  std::mutex mutex_;
  std::condition_variable closing_;
  bool is_closing_ = false;
  /// The transfers before it have ended once it has, so they need not be kept.
  std::optional<Queued> newest_;
  std::thread thread_;
};

}  // namespace heddle
