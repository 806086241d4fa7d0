#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "comm/call.h"
#include "comm/transport.h"
#include "comm/work_queue.h"

namespace heddle {

/// A few numbers that a call tells the other ranks, which saves it a round of its own.
using Facts = std::array<std::int64_t, 5>;

/// What each rank sends in a round. Its size is fixed, so that even ranks that disagree exchange equal messages.
struct Notice {
  /// The fingerprint of the rank's call. 0 if it makes none, and only asks for transfers.
  std::uint64_t call = 0;
  /// How many transfers it has made, which must be the same on all ranks.
  std::uint64_t transfers = 0;
  Facts facts = {};
  /// See `ThreadGate::in_guest_forward`.
  bool is_guest = false;
  bool with_gradients = false;

  // For `StopPoll`.
  bool wants_to_stop = false;

  // For `TransferScheduler`.
  bool backward_failed = false;
  std::int32_t buckets_sent = 0;
  std::int32_t buckets_ready = 0;
  std::int64_t wanted_unit = 0;
  std::uint64_t replay = 0;
};

enum class RoundResult : std::uint8_t {
  kAgreed,
  kDisagreed,
  /// Some rank made no call, so those that did must repeat it.
  kUndecided
};

/// Something that travels on an agreement's rounds, and so needs none of its own.
class RoundListener {
 public:
  /// Finishes what an exception left half done, which the other ranks are still waiting for.
  virtual void catch_up() {}
  virtual void before_round(Notice& own) = 0;
  virtual void after_round(std::span<const Notice> all, RoundResult result) = 0;

 protected:
  ~RoundListener() = default;
};

/// Checks that a set of ranks make the same calls, in rounds on the host. Ranks that disagree therefore never enter a
/// transfer, where NCCL would hang.
///
/// Rounds have a connection of their own, so a notice is never taken for data. Use an agreement from one thread at a
/// time, besides its queue's.
class Agreement {
 public:
  /// For one rank.
  Agreement() = default;
  /// Connects `members`, which are global ranks. Each must call this with the same unique `name`.
  Agreement(const CommContext& context, const std::string& name, const std::vector<int>& members,
            std::shared_ptr<WorkQueue> queue);

  [[nodiscard]] int size() const { return control_.size(); }
  /// For work that overlaps with computation. A call from any other thread waits for it first.
  [[nodiscard]] const std::shared_ptr<WorkQueue>& queue() const { return queue_; }
  /// Null for one rank.
  [[nodiscard]] const std::shared_ptr<WaitMonitor>& monitor() const { return monitor_; }

  /// Waits for every rank. Throws on all of them, saying what each called, unless the calls match.
  void agree(const Call& call) { agree(call, {}); }
  /// Returns every rank's facts, or nothing if there is only one rank.
  std::vector<Facts> agree(const Call& call, const Facts& facts);
  /// Takes one round without a call, to let the listeners ask for transfers.
  void meet();
  /// Waits for the queue, and lets the listeners catch up.
  void catch_up();

  void add_listener(RoundListener& listener) { listeners_.push_back(&listener); }
  void remove_listener(RoundListener& listener) { std::erase(listeners_, &listener); }
  /// Names a smaller set of ranks, which must catch up before any call here. With `agrees_first`, each call also waits
  /// there first, because a rank that waits here cannot serve that set's gathers.
  void set_inner(std::shared_ptr<Agreement> inner, bool agrees_first) {
    inner_ = std::move(inner);
    agrees_in_inner_ = agrees_first;
  }

 private:
  /// `compared` is what must match, whereas errors quote `call`.
  void agree_as(const Call& call, const Call& compared, const Facts& facts);
  RoundResult take_round(Notice own);
  [[nodiscard]] RoundResult judge(const Notice& own) const;
  [[noreturn]] void throw_disagreement(const Call& call);

  std::shared_ptr<WorkQueue> queue_ = std::make_shared<WorkQueue>();
  std::shared_ptr<WaitMonitor> monitor_;
  Transport control_;
  at::Tensor own_bytes_;
  at::Tensor all_bytes_;
  std::span<const Notice> notices_;  // of the last round, in `all_bytes_`
  std::vector<RoundListener*> listeners_;
  std::shared_ptr<Agreement> inner_;
  bool agrees_in_inner_ = false;
};

}  // namespace heddle
