#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "cluster/job_board.h"
#include "cluster/relay.h"
#include "cluster/waits.h"
#include "launch/supervisor.h"

namespace heddle {

/// A thread in every rank that reports what a rank cannot report of itself. A host's leader watches the host's other
/// ranks, they watch their leader, and rank 0 watches for a stall of all. Must live until the process ends.
class Watchdog {
 public:
  /// Only a leader has a supervisor, if it starts the ranks, or a relay, if there was a rendezvous.
  Watchdog(JobBoard& board, Supervisor* supervisor, std::unique_ptr<Relay> relay);

  /// The thread calls `end_process` if the job has failed and the program does not end by itself.
  void start(std::function<void()> end_process);
  /// Gives the other hosts the last news.
  void close_relay();

 private:
  using Duration = std::chrono::milliseconds;

  void run(const std::function<void()>& end_process);
  void look_at(int rank, Duration elapsed);
  void look_for_stall(Duration elapsed);

  JobBoard& board_;
  Supervisor* supervisor_;
  std::mutex relay_mutex_;
  std::unique_ptr<Relay> relay_;
  std::map<int, Duration> stopped_for_;
  Stall stall_ = Stall::kNone;
  std::uint32_t stall_revisions_ = 0;
  Duration stall_for_{};
};

}  // namespace heddle
