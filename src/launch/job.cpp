#include "launch/job.h"

#include <heddle/error.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <thread>

#include "base/exception_text.h"
#include "base/text.h"
#include "launch/console.h"
#include "launch/ending.h"
#include "launch/spawn.h"
#include "launch/watchdog.h"
#include "os/platform.h"
#include "os/socket.h"

namespace heddle {
namespace {

using namespace std::chrono_literals;

struct Job {
  std::unique_ptr<JobBoard> board;
  std::unique_ptr<Supervisor> supervisor = nullptr;
  std::unique_ptr<Watchdog> watchdog = nullptr;
  pid_t process = getpid();  // a fork of this process inherits the handlers below, but is no rank
  std::chrono::seconds timeout = Options().timeout;
  std::uint32_t launches = 0;
  std::terminate_handler previous_terminate = nullptr;
  std::once_flag wound_up = {};
};

Job* job = nullptr;  // never freed: the exit handler and the watchdog's thread need it to the end

/// Leaves a job that has failed, and returns its exit status.
int wind_up() {
  const int status = job->board->failure().value().exit_status;
  std::call_once(job->wound_up, [&] {
    flush_output();
    job->board->leave(job->board->own_rank(), status);
    job->watchdog->close_relay();
    wind_up_failed_job(*job->board, job->supervisor.get());
  });
  return status;
}

/// A leader stays to the job's end, as its host's link to the others and so that its exit status is the job's.
void await_other_ranks() {
  JobBoard& board = *job->board;
  const auto start = std::chrono::steady_clock::now();
  for (auto pause = 1ms; !board.failure(); pause = std::min(2 * pause, 16ms)) {
    const bool has_children = job->supervisor && job->supervisor->reap();
    const std::vector<int> running = board.ranks_still_running();
    if (running.empty() && !has_children) return;
    if (board.own_rank() == 0 && std::chrono::steady_clock::now() - start >= job->timeout) {
      board.report({1, concat(running.empty() ? "a rank" : board.name_of(running[0]), " was still running ",
                              job->timeout.count(), " s (the timeout option) after rank 0 had finished")});
    }
    std::this_thread::sleep_for(pause);
  }
}

void on_exit(int status) {
  if (getpid() != job->process) return;
  flush_output();
  job->board->leave(job->board->own_rank(), status);
  if (job->board->is_leader()) await_other_ranks();
  if (!job->board->failure()) return job->watchdog->close_relay();
  const int job_status = wind_up();
  if (status != 0) return;
  std::fflush(nullptr);  // the program's own files, as exit would have
  flush_and_exit(job_status);
}

[[noreturn]] void on_terminate() {
  if (getpid() == job->process) {
    const std::exception_ptr exception = std::current_exception();
    const std::string cause = exception ? " threw: " + text_of(exception) : " called std::terminate";
    const bool first = job->board->report({128 + SIGABRT, job->board->name_of(job->board->own_rank()) + cause});
    const int job_status = wind_up();
    if (!first) flush_and_exit(job_status);
#ifdef __GLIBCXX__
    // The cause has its announcement, so the default handler would only repeat it. A crash reporter gets its turn.
    if (job->previous_terminate == __gnu_cxx::__verbose_terminate_handler) std::abort();
#endif
  }
  job->previous_terminate();
  std::abort();
}

void end_process() {
  // Flushing hangs if another thread is stuck in the middle of a write.
  std::thread([] {
    std::this_thread::sleep_for(10s);
    _exit(1);
  }).detach();
  flush_and_exit(wind_up());
}

void take_part(Meeting meeting, bool starts_ranks) {
  job = new Job{std::move(meeting.board)};
  JobBoard& board = *job->board;
  board.set_process(board.own_rank(), getpid());
  if (starts_ranks) job->supervisor = std::make_unique<Supervisor>(board);
  std::unique_ptr<Relay> relay;
  if (meeting.reception || !meeting.contacts.empty()) {
    relay = std::make_unique<Relay>(board, std::move(meeting.contacts), std::move(meeting.reception));
  }
  job->watchdog = std::make_unique<Watchdog>(board, job->supervisor.get(), std::move(relay));
  job->previous_terminate = std::set_terminate(on_terminate);
  platform::at_exit_with_status(on_exit);
  job->watchdog->start(end_process);
  if (starts_ranks) job->supervisor->start();
}

// Before main, so that the job also learns why a rank failed on its way to `launch`.
[[gnu::constructor(1001)]] void adopt_inherited_job() {
  const auto& given = inheritance();
  if (!given) return;
  take_part({std::make_unique<JobBoard>(std::make_unique<SharedMemory>(given->board_descriptor), given->rank)},
            /*starts_ranks=*/false);
}

Meeting meet_nobody(int ranks, std::chrono::seconds watchdog) {
  const Roster roster{std::vector<int>(ranks, 0), {host_name()}};
  return {std::make_unique<JobBoard>(JobBoard::allocate(ranks), 0, roster, watchdog)};
}

Placement placement_in(const JobBoard& board, const Cluster& cluster) {
  const std::vector<int>& neighbours = board.local_ranks();
  const auto position = std::ranges::find(neighbours, board.own_rank()) - neighbours.begin();
  // A launcher may know that ranks in different containers are on one node.
  const int local_rank = cluster.local_rank.value_or(position);
  return {.rank = board.own_rank(),
          .world_size = board.ranks(),
          .local_rank = local_rank,
          .local_size = cluster.local_size.value_or(std::max<int>(neighbours.size(), local_rank + 1)),
          .node_rank = cluster.node_rank.value_or(board.host_of(board.own_rank()))};
}

}  // namespace

void exit_with_job_failure(const std::string& cause) {
  std::fflush(nullptr);
  if (job == nullptr) {
    notice(cause);
    flush_and_exit(EXIT_FAILURE);
  }
  job->board->report({1, concat(job->board->name_of(job->board->own_rank()), ": ", cause)});
  flush_and_exit(wind_up());
}

Membership join_job(Cluster cluster, int local_size, Timeouts timeouts,
                    const std::function<PortExchange()>& exchange_ports) {
  const bool starts_ranks = cluster.launcher.empty();
  if (starts_ranks) {
    cluster.rank = cluster.node_rank.value_or(0) * local_size;
    cluster.world_size = cluster.num_nodes.value_or(1) * local_size;
  }
  if (job == nullptr) {
    const auto watchdog = cluster.world_size > 1 ? timeouts.watchdog : 0s;  // a lone rank keeps nobody waiting
    send_to_console({.kind = ConsoleMessage::Kind::kFirstRank, .rank = cluster.rank, .text = concat(watchdog.count())});
  }
  if (cluster.world_size == 1) return {};
  platform::require_several_ranks_can_run();

  if (job == nullptr && starts_ranks && cluster.world_size == local_size) {
    take_part(meet_nobody(local_size, timeouts.watchdog), starts_ranks);
  } else if (job == nullptr) {
    const PortExchange ports = cluster.port_is_torchruns && !cluster.is_one_host() ? exchange_ports() : PortExchange();
    take_part(meet(cluster, starts_ranks ? local_size : 1, ports, timeouts), starts_ranks);
  }
  JobBoard& board = *job->board;
  if (board.ranks() != cluster.world_size) {
    throw UsageError(concat("[launch] rank ", board.own_rank(), " asks for ", cluster.world_size,
                            " devices, but its job has ", board.ranks(),
                            " ranks. Every launch of several devices must ask for the same number."));
  }
  job->timeout = timeouts.timeout;
  if (board.is_leader()) board.set_watchdog(timeouts.watchdog);
  return {placement_in(board, cluster), &board, ++job->launches};
}

}  // namespace heddle
