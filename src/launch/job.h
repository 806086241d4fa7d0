#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

#include "cluster/job_board.h"
#include "cluster/launcher.h"
#include "cluster/placement.h"
#include "cluster/rendezvous.h"
#include "os/owning_process.h"

namespace heddle {

class Supervisor;
class Watchdog;

/// This process's place in a job of several processes: the board that it shares with its host's ranks, the ranks that
/// it started, and the thread that watches them. It outlives every `Fabric`, because the job ends only when its ranks
/// exit.
class Job {
 public:
  Job(RendezvousResult rendezvous, bool starts_ranks);
  ~Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  /// Installs the exit and terminate handlers, and starts the watchdog and any other ranks. Register the job first.
  void start();
  /// Takes over the limits of a `launch` call, and returns that call's number.
  std::uint32_t add_launch(Timeouts timeouts);
  [[nodiscard]] const std::shared_ptr<JobBoard>& board() const { return board_; }
  /// Reports `cause` to the other ranks, and ends this process.
  [[noreturn]] void fail(const std::string& cause);

 private:
  /// Returns the job's exit status.
  int leave_after_failure();
  void await_other_ranks();
  void on_exit(int status);
  [[noreturn]] void on_terminate();

  std::shared_ptr<JobBoard> board_;
  std::unique_ptr<Supervisor> supervisor_;  // null unless this rank starts the others
  std::unique_ptr<Watchdog> watchdog_;
  OwningProcess process_;  // a forked child inherits the handlers, but is no rank
  std::chrono::seconds timeout_ = Options().timeout;
  std::uint32_t launches_ = 0;
  std::terminate_handler previous_terminate_ = nullptr;
  std::once_flag left_;
};

/// What one `launch` call learns by joining its job.
struct Membership {
  Placement placement;
  /// Null in a job of one rank.
  std::shared_ptr<JobBoard> board = {};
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
