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
#include "launch/process_registry.h"
#include "launch/spawn.h"
#include "launch/watchdog.h"
#include "os/platform.h"
#include "os/socket.h"

namespace heddle {
namespace {

using namespace std::chrono_literals;

void start_job(RendezvousResult rendezvous, bool starts_ranks) {
  register_job(std::make_unique<Job>(std::move(rendezvous), starts_ranks)).start();
}

// Before main, so that the job also learns why a rank failed on its way to `launch`.
[[gnu::constructor(1001)]] void join_parents_job() {
  const auto& given = inheritance();
  if (!given) return;
  start_job({std::make_unique<JobBoard>(std::make_unique<SharedMemory>(given->board_descriptor), given->rank)},
            /*starts_ranks=*/false);
}

/// For a job whose other ranks this process has yet to start, so that there is nobody to wait for.
RendezvousResult meet_on_one_host(int ranks, std::chrono::seconds watchdog) {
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

Job::Job(RendezvousResult rendezvous, bool starts_ranks) : board_(std::move(rendezvous.board)) {
  board_->set_process(board_->own_rank(), getpid());
  if (starts_ranks) supervisor_ = std::make_unique<Supervisor>(*board_);
  std::unique_ptr<Relay> relay;
  if (rendezvous.server || !rendezvous.contacts.empty()) {
    relay = std::make_unique<Relay>(*board_, std::move(rendezvous.contacts), std::move(rendezvous.server));
  }
  watchdog_ = std::make_unique<Watchdog>(*board_, supervisor_.get(), std::move(relay));
}

Job::~Job() = default;

void Job::start() {
  previous_terminate_ = std::set_terminate([] { registered_job()->on_terminate(); });
  platform::at_exit_with_status([](int status) { registered_job()->on_exit(status); });
  watchdog_->start([] {
    // Flushing hangs if another thread is stuck in the middle of a write.
    std::thread([] {
      std::this_thread::sleep_for(10s);
      _exit(1);
    }).detach();
    flush_and_exit(registered_job()->leave_after_failure());
  });
  if (supervisor_) supervisor_->start();
}

std::uint32_t Job::add_launch(Timeouts timeouts) {
  timeout_ = timeouts.timeout;
  board_->set_before_launch(board_->own_rank(), false);
  if (board_->is_leader()) board_->set_watchdog(timeouts.watchdog);
  return ++launches_;
}

void Job::fail(const std::string& cause) {
  board_->report({1, concat(board_->name_of(board_->own_rank()), ": ", cause)});
  flush_and_exit(leave_after_failure());
}

int Job::leave_after_failure() {
  const int status = board_->failure().value().exit_status;
  std::call_once(left_, [&] {
    flush_output();
    board_->leave(board_->own_rank(), status);
    watchdog_->close_relay();
    shut_down_failed_job(*board_, supervisor_.get());
  });
  return status;
}

/// A host's first rank stays until the job ends: it links the host to the others, and its exit status is the job's.
void Job::await_other_ranks() {
  const auto began = std::chrono::steady_clock::now();
  for (auto pause = 1ms; !board_->failure(); pause = std::min(2 * pause, 16ms)) {
    const bool has_children = supervisor_ && supervisor_->reap();
    const std::vector<int> running = board_->ranks_still_running();
    if (running.empty() && !has_children) return;
    if (board_->own_rank() == 0 && std::chrono::steady_clock::now() - began >= timeout_) {
      board_->report({1, concat(running.empty() ? "a rank" : board_->name_of(running[0]), " was still running ",
                                timeout_.count(), " s (the timeout option) after rank 0 had finished")});
    }
    std::this_thread::sleep_for(pause);
  }
}

void Job::on_exit(int status) {
  if (!process_.is_this_one()) return;
  finish_tasks_at_exit();  // those that are older than this handler have not been finished yet
  flush_output();
  board_->leave(board_->own_rank(), status);
  if (board_->is_leader()) await_other_ranks();
  if (!board_->failure()) return watchdog_->close_relay();
  const int job_status = leave_after_failure();
  if (status != 0) return;
  std::fflush(nullptr);  // the program's own files, as exit would have
  flush_and_exit(job_status);
}

void Job::on_terminate() {
  if (process_.is_this_one()) {
    const std::exception_ptr exception = std::current_exception();
    const std::string cause = exception ? " threw: " + text_of(exception) : " called std::terminate";
    const int rank = board_->own_rank();
    const bool first = board_->report({128 + SIGABRT, board_->name_of(rank) + cause + board_->advice_on_end_of(rank)});
    const int job_status = leave_after_failure();
    if (!first) flush_and_exit(job_status);
#ifdef __GLIBCXX__
    // The cause has been printed, and the default handler would print it again. Any other, such as a crash reporter,
    // runs.
    if (previous_terminate_ == __gnu_cxx::__verbose_terminate_handler) std::abort();
#endif
  }
  previous_terminate_();
  std::abort();
}

void exit_with_job_failure(const std::string& cause) {
  std::fflush(nullptr);
  if (Job* job = registered_job()) job->fail(cause);
  notice(cause);
  flush_and_exit(EXIT_FAILURE);
}

Membership join_job(Cluster cluster, int local_size, Timeouts timeouts,
                    const std::function<PortExchange()>& exchange_ports) {
  const bool starts_ranks = cluster.launcher.empty();
  if (starts_ranks) {
    cluster.rank = cluster.node_rank.value_or(0) * local_size;
    cluster.world_size = cluster.num_nodes.value_or(1) * local_size;
  }
  const bool is_first = registered_job() == nullptr;
  if (is_first) {
    const auto watchdog = cluster.world_size > 1 ? timeouts.watchdog : 0s;  // a lone rank keeps nobody waiting
    send_to_console({.kind = ConsoleMessage::Kind::kFirstRank, .rank = cluster.rank, .text = concat(watchdog.count())});
  }
  if (cluster.world_size == 1) return {};
  platform::require_ranks_can_be_processes();

  if (is_first && starts_ranks && cluster.world_size == local_size) {
    start_job(meet_on_one_host(local_size, timeouts.watchdog), starts_ranks);
  } else if (is_first) {
    const PortExchange ports = cluster.port_is_torchruns && !cluster.is_one_host() ? exchange_ports() : PortExchange();
    start_job(meet(cluster, starts_ranks ? local_size : 1, ports, timeouts), starts_ranks);
  }
  Job& job = *registered_job();
  const JobBoard& board = *job.board();
  if (board.ranks() != cluster.world_size) {
    throw UsageError(concat("[launch] rank ", board.own_rank(), " asks for ", cluster.world_size,
                            " devices, but its job has ", board.ranks(),
                            " ranks. Every launch of several devices must ask for the same number."));
  }
  return {placement_in(board, cluster), job.board(), job.add_launch(timeouts)};
}

}  // namespace heddle
