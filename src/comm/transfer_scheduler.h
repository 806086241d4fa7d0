#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/gather_service.h"
#include "comm/group.h"
#include "comm/order_memory.h"

namespace heddle {

/// Puts the data ranks' gathers and gradient buckets into one order, whatever path each rank takes through the model.
///
/// The order is a list of transfers that all ranks have committed to. A round adds to it in one of two ways:
/// - Replay. If all ranks predict the same order, they commit to all of it, and it needs no further round.
/// - Negotiation. Otherwise they commit to the units that some rank wants and the buckets that all have ready.
///
/// A rank plays the list to its end before it joins the next round. It sends its real shards for gathers that it does
/// not want, and zeros for buckets that it has not filled, which are sent again later. So a wrong prediction or an
/// exception costs time, but never a result.
///
/// Call it from a task of `queue()`, or after draining that.
class TransferScheduler final : RoundListener {
 public:
  /// How a gather relates to the ones before it.
  struct GatherHint {
    /// The last pass had no gradients, so what follows is not part of the same step.
    bool follows_evaluation = false;
    bool with_gradients = true;
    /// The pass does not prefetch yet, so its order will change.
    bool is_warming_up = false;
  };

  /// Reduces the bucket at a position, or sends zeros if it is not `ready`. It may be called again for one position.
  using SendBucket = std::function<void(std::size_t position, bool ready)>;

  /// `shard` must share its agreement with `data`. Without `replays`, every transfer is negotiated.
  TransferScheduler(std::shared_ptr<Group> data, std::shared_ptr<Group> shard, bool replays);
  ~TransferScheduler();
  TransferScheduler(const TransferScheduler&) = delete;
  TransferScheduler& operator=(const TransferScheduler&) = delete;

  [[nodiscard]] WorkQueue& queue() const { return *agreement_.queue(); }
  [[nodiscard]] GatherService& units() { return units_; }

  /// Returns the whole unit. The other ranks help whenever they gather or wait in any call.
  [[nodiscard]] at::Tensor gather(const UnitShard& unit, GatherHint hint);

  /// Agrees on an optimizer's step under fsdp, and in the same round on the gathers of the next forward pass.
  /// No transfer may follow that is not this scheduler's.
  void agree_on_step(const Call& call);

  /// Agrees on a backward pass. Returns whether all ranks have the same `order`, a fingerprint of their buckets' order.
  bool agree_on_backward(const Call& call, std::uint64_t order);
  /// Follows that, once the ranks know how many buckets they will send.
  void open_buckets(std::size_t count, SendBucket send);
  /// Says that the first `count` buckets are full. Returns once they have left, unless a rank that has not filled them
  /// is waiting for this one in some call.
  void send_buckets(std::size_t count);
  /// How many have left with this rank's gradients.
  [[nodiscard]] std::size_t buckets_sent() const { return backward_ ? backward_->sent : 0; }
  /// Agrees on the end of the pass, by which time every open bucket has been sent. Returns as `Agreement::agree` does.
  /// Throws on all ranks if the pass failed on any. `path` tells this kind of step from others in the same loop.
  std::vector<Facts> end_backward(const Call& call, const Facts& facts, std::uint64_t path);
  /// For a pass that threw. The exception need not wait for the other ranks: this rank's next call or gather plays the
  /// rest of the pass with `send_zeros`, and then tells them the `cause`.
  void abandon_backward(const Call& end, std::string cause, SendBucket send_zeros);

 private:
  struct Transfer {
    std::int64_t code;  // as in `OrderMemory::Order`
    std::shared_ptr<const UnitShard> unit;
  };

  struct Backward {
    SendBucket send;
    std::size_t count;
    std::size_t ready = 0;
    std::size_t sent = 0;
    bool is_held_up = false;  // by a rank that waits in a call, without the next bucket
    bool failed_anywhere = false;
    std::optional<std::pair<Call, std::string>> abandoned = {};
  };

  /// What this rank has wanted since an occasion, and what all ranks have played.
  struct Recording {
    std::uint64_t occasion;
    bool is_replay = false;
    OrderMemory::Order wanted = {};
    OrderMemory::Order played = {};
    bool is_typical = true;
  };

  void catch_up() override;
  void before_round(Notice& own) override;
  void after_round(std::span<const Notice> all, RoundResult result) override;

  /// Only proposals of one `kind` can match.
  void propose(std::uint64_t occasion, std::uint64_t kind);
  void withdraw_proposal();
  void commit_to_requests(std::span<const Notice> all);
  void record(std::int64_t code);
  void end_recording();
  /// Plays the committed transfers up to the first with that code, and returns its result. Plays all if there is none.
  std::optional<at::Tensor> play_until(std::optional<std::int64_t> code);
  Backward& open_backward();

  std::shared_ptr<Group> data_;
  Agreement& agreement_;
  GatherService units_;
  bool replays_;

  std::deque<Transfer> committed_;
  bool is_replay_unstarted_ = false;
  std::uint64_t proposal_ = 0;  // the fingerprint of `proposed_`, or 0
  std::deque<Transfer> proposed_;
  bool proposal_was_taken_ = false;
  std::int64_t wanted_unit_ = 0;
  at::Tensor arrived_;

  OrderMemory memory_;
  std::optional<Recording> recording_;
  std::uint64_t last_path_ = 0;

  std::optional<Backward> backward_;
  bool is_ending_backward_ = false;
  bool had_call_in_backward_ = false;
};

}  // namespace heddle
