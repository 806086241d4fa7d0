#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "cluster/link.h"

namespace heddle {

/// What a process sends to rank 0 to join a job.
struct JoinRequest {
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
  static std::optional<JoinRequest> from(const Message& message);
  [[nodiscard]] std::vector<int> ranks() const;
};

/// Rank 0's listener. It accepts each rank of its own job once, and sends any other process the reason for refusing.
class RendezvousServer {
 public:
  struct Peer {
    JoinRequest request;
    Link link;
  };

  RendezvousServer(Descriptor listener, JoinRequest own);

  /// Waits up to `timeout` for requests, and returns the processes that it accepted.
  std::vector<Peer> admit(std::chrono::milliseconds timeout);
  [[nodiscard]] bool is_complete() const { return missing_ == 0; }
  [[nodiscard]] std::vector<int> missing_ranks() const;

 private:
  struct Connection {
    Link link;
    std::chrono::steady_clock::time_point since;
  };

  [[nodiscard]] std::optional<std::string> reason_to_refuse(const JoinRequest& request) const;
  void mark_present(const JoinRequest& request);

  Descriptor listener_;
  JoinRequest own_;
  std::vector<bool> present_;
  int missing_;
  std::vector<Connection> connections_;
};

}  // namespace heddle
