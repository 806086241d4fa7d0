#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "cluster/job_board.h"
#include "cluster/relay.h"
#include "cluster/stall_watch.h"
#include "launch/supervisor.h"

namespace heddle {

/// A thread in every rank that reports ranks that have died or been stopped. A host's leader, its first rank, watches
/// the host's other ranks, and they watch it. Rank 0 also watches for a deadlock. Must live until the process ends.
class Watchdog {
 public:
  /// Only a leader has a supervisor, if it starts the ranks, or a relay, if there was a rendezvous.
  Watchdog(JobBoard& board, Supervisor* supervisor, std::unique_ptr<Relay> relay);

  /// The thread calls `end_process` if the job has failed and the program does not end by itself.
  void start(std::function<void()> end_process);
  /// Sends the other hosts any changes that they have not had yet, and closes the links.
  void close_relay();

 private:
  using Duration = std::chrono::milliseconds;

  void run(const std::function<void()>& end_process);
  void look_at(int rank, Duration elapsed);

  JobBoard& board_;
  Supervisor* supervisor_;
  std::mutex relay_mutex_;
  std::unique_ptr<Relay> relay_;
  std::map<int, Duration> stopped_for_;
  StallWatch stalls_;
};

}  // namespace heddle
