#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "cluster/job_board.h"
#include "cluster/launcher.h"
#include "cluster/rendezvous_server.h"

namespace heddle {

/// How the ranks learn a port that the system picks for rank 0. Empty where the cluster's own port is free for it.
struct PortExchange {
  std::function<void(int port)> publish;
  std::function<std::optional<int>()> look_up;
};

struct Timeouts {
  std::chrono::seconds timeout;
  std::chrono::seconds watchdog;
};

/// The result of the rendezvous for one process.
struct RendezvousResult {
  /// The leader of another host.
  struct Contact {
    int rank;
    Link link;
  };

  std::unique_ptr<JobBoard> board;
  /// Rank 0 keeps a link to each other host's leader, and those one to rank 0.
  std::vector<Contact> contacts = {};
  /// Only on rank 0, which keeps listening so that it can tell a process that comes late why it is refused.
  std::unique_ptr<RendezvousServer> server = {};
};

/// Meets the job's other processes at rank 0. This one stands for `rank_count` ranks from `cluster.rank` on.
/// Throws a `CommunicationError` that names the address and the ranks that are missing.
RendezvousResult meet(const Cluster& cluster, int rank_count, const PortExchange& ports, Timeouts timeouts);

}  // namespace heddle
