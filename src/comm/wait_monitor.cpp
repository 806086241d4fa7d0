#include "comm/wait_monitor.h"

#include <c10/util/ScopeExit.h>
#include <heddle/error.h>

#include <algorithm>
#include <thread>

#include "base/exception_text.h"
#include "base/hash.h"
#include "base/text.h"
#include "cluster/waits.h"
#include "device/timeline.h"

namespace heddle {
namespace {

using namespace std::chrono_literals;

constexpr auto kWorthPosting = 300ms;
constexpr auto kBlockedAfter = 1500ms;
// A longer time between checks means that the whole job was suspended, which does not count as waiting.
constexpr auto kLongestGap = 500ms;
// News that a rank on another host has left may overtake its last data, which takes another connection.
constexpr auto kNewsDelay = 3s;
constexpr auto kLastTransferGrace = 20s;

std::string skipped_transfers(const JobBoard& board, int rank) {
  return concat(board.name_of(rank), " left a collective call before it had sent its data, probably on an exception ",
                "that the program caught. The ranks' state may now differ: resume from a checkpoint");
}

}  // namespace

WaitMonitor::WaitMonitor(const CommContext& context, const std::string& name, std::vector<int> members,
                         std::shared_ptr<const WorkQueue> queue)
    : context_(context),
      board_(*context.board),
      queue_(std::move(queue)),
      group_(fingerprint(name)),
      failure_key_(name + "/failure"),
      members_(std::move(members)) {}

WaitPolicy WaitMonitor::policy_for(const std::vector<int>& members) {
  return {.may_spin = [this] { return board_.has_a_core && !queue_->in_background(); },
          .check =
              [this, members](std::optional<int> late, std::chrono::milliseconds waited) {
                check(members, late ? std::optional(members[*late]) : late, waited);
              }};
}

void WaitMonitor::run(Kind kind, c10::function_ref<void()> operation) {
  if (failure_) throw_failure();
  const TimedPhase timed(context_.timeline.get(), context_.in_background || queue_->is_own_thread()
                                                      ? Phase::kOverlapped
                                                      : Phase::kCommunication);
  kind_ = kind;
  if (kind == Kind::kRound) ++rounds_;
  if (kind == Kind::kTransfer) {
    ++transfers_;
    ++board_.transfers_under_way;
  }
  const auto finish = c10::make_scope_exit([&] {
    if (kind == Kind::kTransfer) --board_.transfers_under_way;
    if (wait_ && wait_->posted) board_.post_wait(board_.own_rank(), {});
    wait_.reset();
  });
  try {
    return operation();
  } catch (const NetworkError& error) {
    failure_ = explain(error);
  } catch (const CommunicationError& error) {
    if (!failure_) failure_ = error.what();
  } catch (...) {
    fail(concat(board_.name_of(board_.own_rank()), " failed in a transfer: ", text_of(std::current_exception())));
  }
  throw_failure();
}

void WaitMonitor::fail(const std::string& cause) {
  if (failure_) return;
  failure_ = cause;
  board_.bulletins().post(failure_key_, cause, Bulletins::Reach::kAllHosts);
}

void WaitMonitor::throw_failure() const {
  const std::string& cause = failure_.value();
  const std::string text = concat("[collective] rank ", board_.own_rank(), " cannot finish ", call_.text(), ": ", cause,
                                  cause.ends_with('.') || cause.find('\n') != std::string::npos ? "" : ".");
  board_.note_error(text);
  throw CommunicationError(text);
}

void WaitMonitor::throw_out_of_step(int rank) {
  fail(skipped_transfers(board_, rank));
  throw_failure();
}

void WaitMonitor::require_present(std::span<const int> ranks) {
  if (!failure_) failure_ = why_not_all_are_coming(ranks);
  if (failure_) throw_failure();
}

void WaitMonitor::require_members_in_step() {
  for (const int member : members_) {
    // A member is in the next round, with fewer transfers. That round needs this rank, so the member will never send.
    const Wait theirs = board_.wait_of(member);
    if (theirs.group == group_ && theirs.rounds > rounds_ && theirs.transfers < transfers_) throw_out_of_step(member);
  }
}

std::optional<std::string> WaitMonitor::why_not_all_are_coming(std::span<const int> ranks) const {
  for (const int member : ranks) {
    if (auto reason = board_.why_not_coming(member)) return reason;
  }
  return std::nullopt;
}

void WaitMonitor::check(std::span<const int> peers, std::optional<int> late, std::chrono::milliseconds waited) {
  if (const auto failure = board_.failure()) throw CommunicationError(failure->text);
  if (const auto reason = late ? board_.why_not_coming(*late) : std::nullopt) {
    throw CommunicationError(*reason);
  }
  if (const auto cause = board_.bulletins().find(failure_key_)) throw CommunicationError(*cause);

  const auto now = Clock::now();
  if (!wait_) last_check_ = now - waited;
  LongWait& wait = wait_ ? *wait_ : wait_.emplace(LongWait{now - waited});
  if (const auto gap = now - std::exchange(last_check_, now); gap > kLongestGap) wait.start += gap - kLongestGap;
  if (waited >= context_.timeout && now - wait.start >= context_.timeout) time_out(late);
  if (const auto reason = why_not_all_are_coming(peers)) {
    if (!wait.saw_a_member_gone) wait.saw_a_member_gone = now;
    // A rank that has done its part of a long transfer may leave well before this one has finished.
    const auto grace = kind_ == Kind::kTransfer ? kNewsDelay + kLastTransferGrace : kNewsDelay;
    if (now - *wait.saw_a_member_gone > grace) throw CommunicationError(*reason);
  }
  if (now - wait.start < kWorthPosting) return;
  if (kind_ == Kind::kTransfer) require_members_in_step();
  if (queue_->in_background() || context_.in_background) return;
  post(wait);
  if (board_.watchdog() > 0s && now - wait.start > board_.watchdog() && !std::exchange(wait.warned, true)) warn();
}

void WaitMonitor::time_out(std::optional<int> late) const {
  std::vector<int> absent;
  for (const int member : members_) {
    if (!context_.in_background && member != board_.own_rank() && board_.wait_of(member).group != group_)
      absent.push_back(member);
  }
  // Across hosts, the late rank may itself be waiting for the network.
  if (late && (board_.hosts() == 1 || absent.empty())) absent = {*late};
  throw CommunicationError(concat(absent.empty() ? "the other ranks' data" : name_ranks(absent),
                                  " did not arrive within ", context_.timeout.count(), " s (the timeout option)"));
}

void WaitMonitor::post(LongWait& wait) {
  const bool is_brief = kind_ == Kind::kConnection || kind_ == Kind::kRound;
  const bool blocked = is_brief && board_.transfers_under_way == 0 && Clock::now() - wait.start > kBlockedAfter;
  if (wait.posted && blocked == wait.posted_as_blocked) return;
  board_.post_wait(board_.own_rank(),
                   {group_, static_cast<int>(members_.size()), blocked, call_.text(), rounds_, transfers_});
  wait.posted = true;
  wait.posted_as_blocked = blocked;
}

void WaitMonitor::warn() const {
  std::vector<int> late;
  bool debugged = false;
  for (int rank = 0; rank < board_.ranks(); ++rank) {
    const platform::ProcessState state = board_.state_of(rank);
    if (state == platform::ProcessState::kStopped) return;  // the watchdog reports that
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
                " s. The job goes on for up to ", context_.timeout.count(), " s (the timeout option).",
                list_waits(board_)));
}

std::string WaitMonitor::explain(const NetworkError& error) {
  for (const auto start = Clock::now(); Clock::now() - start < kNewsDelay; std::this_thread::sleep_for(10ms)) {
    if (auto reason = why_not_all_are_coming(members_)) return std::move(*reason);
    // A member that gives the group up closes its connections, and may live on.
    if (auto cause = board_.bulletins().find(failure_key_)) return std::move(*cause);
  }
  // The ranks on this host that wait for this one would not hear of it otherwise.
  std::string text = concat(board_.name_of(board_.own_rank()), " lost a connection to another rank: ", error.what());
  board_.report({1, text});
  return text;
}

}  // namespace heddle
