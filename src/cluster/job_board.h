#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "cluster/bulletins.h"
#include "cluster/thread_memory.h"
#include "os/platform.h"
#include "os/shared_memory.h"

namespace heddle {

struct Failure {
  int exit_status;
  /// "rank 1 exited with status 3"
  std::string text;
};

/// Who is where, as one host knows it.
struct Roster {
  /// By rank. Hosts are numbered in the order of their first ranks.
  std::vector<int> host_of;
  std::vector<std::string> host_names;
  /// Where the other hosts reach this one.
  std::string address = "127.0.0.1";
};

/// A collective that a rank has been in for some time.
struct Wait {
  /// 0 if the rank is not waiting.
  std::uint64_t group = 0;
  int group_size = 0;
  /// Nothing but the arrival of other ranks can end it.
  bool blocked = false;
  std::string call = {};
  /// How many rounds and transfers the rank has begun in that group.
  std::uint64_t rounds = 0;
  std::uint64_t transfers = 0;
};

/// What the ranks on one host know of the whole job, in shared memory: who is where, who waits for what, who has left,
/// and the first failure. A `Relay` keeps the hosts' boards alike. Safe from any thread.
class JobBoard {
 public:
  static std::unique_ptr<SharedMemory> allocate(int ranks);
  /// Fills in new memory, for the host's first rank.
  JobBoard(std::shared_ptr<SharedMemory> memory, int own_rank, const Roster& roster, std::chrono::seconds watchdog);
  /// Joins a board that `is_filled_in`.
  JobBoard(std::shared_ptr<SharedMemory> memory, int own_rank);
  static bool is_filled_in(const SharedMemory& memory);
  /// Each rank's view of a new board, for ranks that are threads of this process.
  static std::vector<std::shared_ptr<JobBoard>> for_threads(int ranks, std::chrono::seconds watchdog);

  /// Null unless the ranks are threads.
  [[nodiscard]] ThreadMemory* thread_memory() const { return thread_memory_.get(); }
  [[nodiscard]] int descriptor() const { return memory_->descriptor(); }
  [[nodiscard]] Bulletins& bulletins() { return bulletins_; }

  [[nodiscard]] int own_rank() const { return own_rank_; }
  [[nodiscard]] int ranks() const;
  [[nodiscard]] int hosts() const;
  [[nodiscard]] int host_of(int rank) const;
  /// The ranks of this host. The first is its leader.
  [[nodiscard]] const std::vector<int>& local_ranks() const { return local_ranks_; }
  [[nodiscard]] bool is_leader() const { return own_rank_ == local_ranks_.front(); }
  [[nodiscard]] std::string address() const;
  /// "rank 2", or among several hosts "rank 2 on node7".
  [[nodiscard]] std::string name_of(int rank) const;

  [[nodiscard]] std::chrono::seconds watchdog() const;
  void set_watchdog(std::chrono::seconds limit);

  /// Of a rank on this host; 0 until it has been started.
  [[nodiscard]] pid_t process_of(int rank) const;
  void set_process(int rank, pid_t process);
  /// As its host's watchdog last saw it.
  [[nodiscard]] platform::ProcessState state_of(int rank) const;
  void set_state(int rank, platform::ProcessState state);

  /// True from when Heddle starts the program again for `rank` until that process calls `launch`.
  void set_before_launch(int rank, bool before);
  /// What to add to the news of that rank's end. Empty unless it came before `launch`.
  [[nodiscard]] std::string advice_on_end_of(int rank) const;

  void post_wait(int rank, const Wait& wait);
  [[nodiscard]] Wait wait_of(int rank) const;
  /// Changes whenever the rank's wait or state does.
  [[nodiscard]] std::uint32_t revision_of(int rank) const;

  /// Records that `rank` is ending with `exit_status`; anything but 0 is a failure.
  void leave(int rank, int exit_status);
  [[nodiscard]] std::optional<int> exit_status(int rank) const;
  [[nodiscard]] std::vector<int> ranks_still_running() const;
  /// Why waiting for `rank` is pointless, if it is.
  [[nodiscard]] std::optional<std::string> why_not_coming(int rank) const;

  /// Keeps the first failure only, as the later ones follow from it. Returns whether this was the first.
  bool report(const Failure& failure);
  [[nodiscard]] std::optional<Failure> failure() const;
  /// An error that this rank threw. If the program catches it and exits with a failure, it is quoted as the cause.
  void note_error(std::string text);
  void forget_error() { error_is_current_.store(false, std::memory_order_relaxed); }

  /// True for one caller on this host, which must print the failure and then call `mark_announced`.
  bool claim_announcement();
  void mark_announced();
  [[nodiscard]] bool is_announced() const;

  /// Of this rank, on any thread. While data moves, the rank is not blocked.
  std::atomic<int> transfers_under_way = 0;
  /// Whether this rank can spin without taking a core from another. `launch` finds that out.
  std::atomic<bool> has_a_core = false;

 private:
  struct Header;
  struct Entry;
  static std::size_t bytes_needed(int ranks);
  [[nodiscard]] Header& header() const;
  [[nodiscard]] Entry& entry(int rank) const;
  void find_local_ranks();

  std::shared_ptr<SharedMemory> memory_;
  std::shared_ptr<ThreadMemory> thread_memory_;
  int own_rank_;
  Bulletins bulletins_;
  std::vector<int> local_ranks_;
  std::recursive_mutex mutex_;
  std::string error_;
  std::atomic<bool> error_is_current_ = false;
};

}  // namespace heddle
