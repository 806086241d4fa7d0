#pragma once

#include <sys/types.h>

#include <map>
#include <mutex>
#include <string>

#include "cluster/job_board.h"

namespace heddle {

/// Starts a host's other ranks as child processes, and posts on the board how each one ends. Thread-safe.
class Supervisor {
 public:
  explicit Supervisor(JobBoard& board) : board_(board) {}

  /// Starts the host's other ranks.
  void start();
  /// Collects the ranks that have ended, and returns whether any is left.
  bool reap();
  void kill_all();

 private:
  void post_end(int rank, int wait_status);

  JobBoard& board_;
  std::mutex mutex_;
  std::map<int, pid_t> running_;
};

/// "was killed by signal 11 (Segmentation fault)"
std::string describe_kill(int signal);

}  // namespace heddle
