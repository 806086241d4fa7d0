#include "comm/wait_monitor.h"

#include <heddle/error.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "base/hash.h"
#include "base/text.h"
#include "cluster/waits.h"

namespace heddle {
namespace {

using namespace std::chrono_literals;

constexpr auto kWorthPosting = 300ms;
constexpr auto kBlockedAfter = 1500ms;
// A longer time between checks means that the whole job was suspended, which does not count as waiting.
constexpr auto kLongestGap = 500ms;
// News of a rank on another host and its last data take different roads, and either may come first.
constexpr auto kNewsDelay = 3s;

// While any thread moves data, the rank may yet get on.
std::atomic<int> transfers_under_way = 0;

}  // namespace

WaitMonitor::Operation::Operation(WaitMonitor& monitor, bool is_agreement) : monitor_(monitor) {
  monitor.in_agreement_ = is_agreement;
  if (!is_agreement) ++transfers_under_way;
}

WaitMonitor::Operation::~Operation() {
  if (!monitor_.in_agreement_) --transfers_under_way;
  if (monitor_.wait_ && monitor_.wait_->posted) monitor_.board_.post_wait(monitor_.board_.own_rank(), {});
  monitor_.wait_.reset();
}

WaitMonitor::WaitMonitor(const Rendezvous& rendezvous, const std::string& name, std::vector<int> members)
    : board_(*rendezvous.board),
      timeout_(rendezvous.timeout),
      on_the_side_(rendezvous.on_the_side),
      group_(fingerprint(name)),
      members_(std::move(members)) {}

std::optional<std::string> WaitMonitor::why_not_all_are_coming() const {
  for (const int member : members_) {
    if (auto reason = board_.why_not_coming(member)) return reason;
  }
  return std::nullopt;
}

void WaitMonitor::check(const Call& call, bool in_background, std::optional<int> late,
                        std::chrono::milliseconds waited) {
  if (const auto failure = board_.failure()) throw CommunicationError(failure->text);
  if (const auto reason = late ? board_.why_not_coming(members_[*late]) : std::nullopt) {
    throw CommunicationError(*reason);
  }

  const auto now = Clock::now();
  if (!wait_) last_check_ = now - waited;
  LongWait& wait = wait_ ? *wait_ : wait_.emplace(LongWait{now - waited});
  if (const auto gap = now - std::exchange(last_check_, now); gap > kLongestGap) wait.start += gap - kLongestGap;
  if (waited >= timeout_ && now - wait.start >= timeout_) time_out(late);
  if (const auto reason = in_agreement_ ? why_not_all_are_coming() : std::nullopt) {
    if (!wait.saw_a_member_gone) wait.saw_a_member_gone = now;
    if (now - *wait.saw_a_member_gone > kNewsDelay) throw CommunicationError(*reason);
  }
  if (in_background || on_the_side_ || now - wait.start < kWorthPosting) return;
  post(call, wait);
  if (board_.watchdog() > 0s && now - wait.start > board_.watchdog() && !std::exchange(wait.warned, true)) warn();
}

void WaitMonitor::time_out(std::optional<int> late) const {
  std::vector<int> absent;
  for (const int member : members_) {
    if (!on_the_side_ && member != board_.own_rank() && board_.wait_of(member).group != group_)
      absent.push_back(member);
  }
  // Across hosts, the late rank may itself be waiting for the network.
  if (late && (board_.hosts() == 1 || absent.empty())) absent = {members_[*late]};
  throw CommunicationError(concat(absent.empty() ? "the other ranks' data" : name_ranks(absent),
                                  " did not arrive within ", timeout_.count(), " s (the timeout option)"));
}

void WaitMonitor::post(const Call& call, LongWait& wait) {
  const bool blocked = in_agreement_ && transfers_under_way == 0 && Clock::now() - wait.start > kBlockedAfter;
  if (wait.posted && blocked == wait.posted_as_blocked) return;
  board_.post_wait(board_.own_rank(), {group_, static_cast<int>(members_.size()), blocked, call.text()});
  wait.posted = true;
  wait.posted_as_blocked = blocked;
}

void WaitMonitor::warn() const {
  std::vector<int> late;
  bool debugged = false;
  for (int rank = 0; rank < board_.ranks(); ++rank) {
    const platform::ProcessState state = board_.state_of(rank);
    if (state == platform::ProcessState::kStopped) return;  // the watchdog has the word
    if (board_.exit_status(rank)) continue;
    debugged = debugged || state == platform::ProcessState::kHeldByDebugger;
    if (!is_waiting(board_, rank)) {
      late.push_back(rank);
    } else if (rank < board_.own_rank()) {
      return;  // one warning is enough
    }
  }
  notice(concat("Still waiting for ", late.empty() ? "the network" : name_ranks(late),
                debugged ? ", held by a debugger," : "", " after ", board_.watchdog().count(),
                " s. The job goes on for up to ", timeout_.count(), " s (the timeout option).", list_waits(board_)));
}

std::string WaitMonitor::explain(const NetworkError& error) {
  for (const auto start = Clock::now(); Clock::now() - start < kNewsDelay; std::this_thread::sleep_for(10ms)) {
    if (auto reason = why_not_all_are_coming()) return std::move(*reason);
  }
  // The ranks on this host that wait for this one would not hear of it otherwise.
  std::string text = concat(board_.name_of(board_.own_rank()), " lost a connection to another rank: ", error.what());
  board_.report({1, text});
  return text;
}

}  // namespace heddle
