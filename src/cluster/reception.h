#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "cluster/link.h"

namespace heddle {

/// What a process says of itself when it asks to join a job.
struct Application {
  std::string job;
  int world_size = 0;
  /// It stands for `rank_count` ranks from `rank` on: itself, and any that it will start.
  int rank = 0;
  int rank_count = 1;
  /// Equal for processes that can share memory.
  std::string host_identity;
  std::string host_name;
  std::string address;
  pid_t process = 0;
  /// The memory that it offers for its host's board.
  std::string board_path;

  [[nodiscard]] Message to_message() const;
  static std::optional<Application> from(const Message& message);
  [[nodiscard]] std::vector<int> ranks() const;
};

/// Rank 0's door: it lets in each rank of its own job once, and tells anyone else why not.
class Reception {
 public:
  struct Guest {
    Application application;
    Link link;
  };

  Reception(Descriptor listener, Application own);

  /// Waits for callers for `timeout` at most, and returns those that it let in.
  std::vector<Guest> admit(std::chrono::milliseconds timeout);
  [[nodiscard]] bool is_complete() const { return missing_ == 0; }
  [[nodiscard]] std::vector<int> missing_ranks() const;

 private:
  struct Caller {
    Link link;
    std::chrono::steady_clock::time_point since;
  };

  [[nodiscard]] std::optional<std::string> objection_to(const Application& application) const;
  void mark_present(const Application& application);

  Descriptor listener_;
  Application own_;
  std::vector<bool> present_;
  int missing_;
  std::vector<Caller> callers_;
};

}  // namespace heddle
