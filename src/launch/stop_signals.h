#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>

namespace heddle {

/// Whether one rank has been asked to stop, by the program or by a signal.
///
/// SIGTERM and Ctrl-C are meant for the process, so once a job has taken one, every later job is asked to stop too.
/// SIGUSR1 asks only the jobs that exist when it comes.
class StopRequest {
 public:
  /// Ranks that are threads leave signals to their host.
  explicit StopRequest(bool takes_signals);
  /// When the last job that listens has ended, the signals are handled as they were before the first.
  ~StopRequest();
  StopRequest(const StopRequest&) = delete;
  StopRequest& operator=(const StopRequest&) = delete;

  /// From now on SIGTERM, SIGUSR1 and a first SIGINT are requests, and end nothing. A handler of the program's own
  /// still runs, and a signal that it ignores stays ignored.
  void listen();
  /// Safe from any thread, and in a signal handler.
  void ask() noexcept { asked_ = true; }
  [[nodiscard]] bool was_asked() const;

 private:
  bool takes_signals_;
  std::atomic<bool> is_listening_ = false;
  std::uint32_t earlier_user_signals_;
  std::atomic<bool> asked_ = false;
};

/// Passes a signal on to a rank, which may have had it directly too and must not count it twice. Safe in a handler.
void forward_signal(pid_t process, int signal);

}  // namespace heddle
