#pragma once

#include <cstdint>
#include <functional>

#include "cluster/job_board.h"
#include "cluster/launcher.h"
#include "cluster/placement.h"
#include "cluster/rendezvous.h"

namespace heddle {

/// This process's part in a job.
struct Membership {
  Placement placement;
  /// Null in a job of one rank.
  JobBoard* board = nullptr;
  /// Which `launch` call this is. Later ones reuse the ranks of the first.
  std::uint32_t launch_number = 0;
};

/// Meets the job's other processes, and unless a launcher has done so, starts this node's other ranks, to make
/// `local_size`. From then on a failure of any rank ends them all, and makes each host's first rank exit non-zero.
Membership join_job(Cluster cluster, int local_size, Timeouts timeouts,
                    const std::function<PortExchange()>& exchange_ports = {});

/// Fails the job with `cause`, and ends this process. An exit handler may call it.
[[noreturn]] void exit_with_job_failure(const std::string& cause);

}  // namespace heddle
