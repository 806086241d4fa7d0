#include "cluster/job_board.h"

#include <algorithm>
#include <array>
#include <thread>

#include "base/text.h"

namespace heddle {
namespace {

// At the end of the memory. Only pages that are written take any.
constexpr std::size_t kBulletinBytes = std::size_t{64} << 20;

std::span<std::byte> bulletin_space(const SharedMemory& memory) {
  return std::span(memory.data(), memory.size()).last(kBulletinBytes);
}

template <std::size_t N>
void store_text(std::array<char, N>& field, std::string_view text) {
  field[text.copy(field.data(), N - 1)] = '\0';
}

}  // namespace

struct JobBoard::Header {
  std::atomic<bool> filled_in;
  int ranks;
  int hosts;
  std::array<char, 128> address;
  std::atomic<std::int64_t> watchdog_seconds;
  std::atomic<int> first_to_report;  // rank + 1
  std::atomic<bool> announcement_claimed;
  std::atomic<bool> announced;
};

struct JobBoard::Entry {
  int host;
  std::array<char, 64> host_name;
  std::atomic<pid_t> process;
  std::atomic<platform::ProcessState> state;
  std::atomic<int> exit_status;  // status + 1
  std::atomic<bool> before_launch;

  std::atomic<std::uint32_t> revision;  // odd while the wait is being written
  std::atomic<std::uint64_t> group;
  std::atomic<int> group_size;
  std::atomic<bool> blocked;
  std::atomic<std::uint64_t> rounds;
  std::atomic<std::uint64_t> transfers;
  std::array<std::atomic<char>, 1024> call;

  // A failure that this rank reports is written here whole before the header points to it, so a kill cannot leave
  // half of one.
  int failure_status;
  std::array<char, 16384> failure_text;
};

std::size_t JobBoard::bytes_needed(int ranks) { return sizeof(Header) + (ranks * sizeof(Entry)) + kBulletinBytes; }

std::unique_ptr<SharedMemory> JobBoard::allocate(int ranks) { return SharedMemory::create(bytes_needed(ranks)); }

std::vector<std::shared_ptr<JobBoard>> JobBoard::for_threads(int ranks, std::chrono::seconds watchdog) {
  const std::shared_ptr<SharedMemory> memory = SharedMemory::create_private(bytes_needed(ranks));
  std::vector boards = {std::make_shared<JobBoard>(memory, 0, Roster{std::vector<int>(ranks, 0), {""}}, watchdog)};
  for (int rank = 1; rank < ranks; ++rank) boards.push_back(std::make_shared<JobBoard>(memory, rank));
  const auto of_groups = std::make_shared<ThreadMemory>();
  for (const auto& board : boards) board->thread_memory_ = of_groups;
  return boards;
}

JobBoard::JobBoard(std::shared_ptr<SharedMemory> memory, int own_rank, const Roster& roster,
                   std::chrono::seconds watchdog)
    : memory_(std::move(memory)), own_rank_(own_rank), bulletins_(bulletin_space(*memory_)) {
  header().ranks = static_cast<int>(roster.host_of.size());
  header().hosts = static_cast<int>(roster.host_names.size());
  store_text(header().address, roster.address);
  set_watchdog(watchdog);
  for (int rank = 0; rank < ranks(); ++rank) {
    entry(rank).host = roster.host_of[rank];
    store_text(entry(rank).host_name, roster.host_names.at(roster.host_of[rank]));
  }
  header().filled_in = true;
  find_local_ranks();
}

JobBoard::JobBoard(std::shared_ptr<SharedMemory> memory, int own_rank)
    : memory_(std::move(memory)), own_rank_(own_rank), bulletins_(bulletin_space(*memory_)) {
  find_local_ranks();
}

bool JobBoard::is_filled_in(const SharedMemory& memory) { return reinterpret_cast<Header*>(memory.data())->filled_in; }

void JobBoard::find_local_ranks() {
  for (int rank = 0; rank < ranks(); ++rank) {
    if (host_of(rank) == host_of(own_rank_)) local_ranks_.push_back(rank);
  }
}

JobBoard::Header& JobBoard::header() const { return *reinterpret_cast<Header*>(memory_->data()); }

JobBoard::Entry& JobBoard::entry(int rank) const {
  return reinterpret_cast<Entry*>(memory_->data() + sizeof(Header))[rank];
}

int JobBoard::ranks() const { return header().ranks; }
int JobBoard::hosts() const { return header().hosts; }
int JobBoard::host_of(int rank) const { return entry(rank).host; }
std::string JobBoard::address() const { return header().address.data(); }

std::string JobBoard::name_of(int rank) const {
  return hosts() == 1 ? concat("rank ", rank) : concat("rank ", rank, " on ", entry(rank).host_name.data());
}

std::chrono::seconds JobBoard::watchdog() const { return std::chrono::seconds(header().watchdog_seconds.load()); }
void JobBoard::set_watchdog(std::chrono::seconds limit) { header().watchdog_seconds = limit.count(); }

pid_t JobBoard::process_of(int rank) const { return entry(rank).process; }
void JobBoard::set_process(int rank, pid_t process) { entry(rank).process = process; }

platform::ProcessState JobBoard::state_of(int rank) const { return entry(rank).state; }

void JobBoard::set_state(int rank, platform::ProcessState state) {
  if (entry(rank).state.exchange(state) != state) entry(rank).revision += 2;
}

void JobBoard::set_before_launch(int rank, bool before) { entry(rank).before_launch = before; }

std::string JobBoard::advice_on_end_of(int rank) const {
  if (!entry(rank).before_launch) return "";
  return "\n  It had not reached heddle::launch. The program is started once for each rank, so all that comes before "
         "that call happens several times. To train inside one running program, use heddle::launch(options, function), "
         "whose ranks are threads.";
}

void JobBoard::post_wait(int rank, const Wait& wait) {
  const std::scoped_lock lock(mutex_);
  Entry& target = entry(rank);
  ++target.revision;
  target.group = wait.group;
  target.group_size = wait.group_size;
  target.blocked = wait.blocked;
  target.rounds = wait.rounds;
  target.transfers = wait.transfers;
  const std::size_t length = std::min(wait.call.size(), target.call.size() - 1);
  for (std::size_t i = 0; i < length; ++i) target.call[i] = wait.call[i];
  target.call[length] = '\0';
  ++target.revision;
}

Wait JobBoard::wait_of(int rank) const {
  const Entry& source = entry(rank);
  for (int attempt = 0; attempt < 8; ++attempt) {  // not for ever: the writer may have been stopped
    const std::uint32_t revision = source.revision;
    Wait wait{source.group, source.group_size, source.blocked, "", source.rounds, source.transfers};
    for (const char character : source.call) {
      if (character == '\0') break;
      wait.call += character;
    }
    if (revision % 2 == 0 && revision == source.revision) return wait;
    std::this_thread::yield();
  }
  return {};
}

std::uint32_t JobBoard::revision_of(int rank) const { return entry(rank).revision; }

void JobBoard::leave(int rank, int exit_status) {
  if (exit_status != 0) {
    const std::scoped_lock lock(mutex_);
    const std::string reason = rank == own_rank_ && error_is_current_ ? " after this error: " + error_ : "";
    report({exit_status, concat(name_of(rank), " exited with status ", exit_status, reason, advice_on_end_of(rank))});
  }
  entry(rank).exit_status = exit_status + 1;
}

std::optional<int> JobBoard::exit_status(int rank) const {
  const int stored = entry(rank).exit_status;
  return stored == 0 ? std::nullopt : std::optional(stored - 1);
}

std::vector<int> JobBoard::ranks_still_running() const {
  std::vector<int> running;
  for (int rank = 0; rank < ranks(); ++rank) {
    if (!exit_status(rank)) running.push_back(rank);
  }
  return running;
}

std::optional<std::string> JobBoard::why_not_coming(int rank) const {
  const bool left = exit_status(rank).has_value();  // read first: a failure is posted before the leaving
  if (const auto first = failure()) return first->text;
  if (!left) return std::nullopt;
  return concat(name_of(rank), " has returned from ", thread_memory_ ? "the function that launch ran" : "main",
                ". Every rank must make every collective call", advice_on_end_of(rank));
}

bool JobBoard::report(const Failure& failure) {
  const std::scoped_lock lock(mutex_);
  if (header().first_to_report != 0) return false;
  entry(own_rank_).failure_status = failure.exit_status;
  store_text(entry(own_rank_).failure_text, failure.text);
  int nobody = 0;
  return header().first_to_report.compare_exchange_strong(nobody, own_rank_ + 1);
}

std::optional<Failure> JobBoard::failure() const {
  const int reporter = header().first_to_report - 1;
  if (reporter < 0) return std::nullopt;
  return Failure{entry(reporter).failure_status, entry(reporter).failure_text.data()};
}

void JobBoard::note_error(std::string text) {
  const std::scoped_lock lock(mutex_);
  error_ = std::move(text);
  error_is_current_ = true;
}

bool JobBoard::claim_announcement() { return !header().announcement_claimed.exchange(true); }
void JobBoard::mark_announced() { header().announced = true; }
bool JobBoard::is_announced() const { return header().announced; }

}  // namespace heddle
