#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/mesh.h"
#include "parallel/bucket.h"

namespace heddle {

/// What the ranks tell each other in the round that ends a backward pass.
struct BackwardFacts {
  bool has_graph = false;
  /// A global rank whose loss was not finite.
  std::optional<int> non_finite_on = {};
  /// A fingerprint of the transfers that this rank will make next. In the result it is empty unless all ranks gave the
  /// same, in which case those transfers need no round of their own.
  std::optional<std::uint64_t> next_transfers = {};
  /// Which comparison of the replicas is due, or 0. The result has the highest of all ranks.
  std::int64_t replica_check = 0;
};

/// The set-up parameters that backward from `loss` will reach, in the order in which their gradients are complete.
std::vector<const Parameter*> parameters_in_backward_order(const at::Tensor& loss);

/// One backward pass whose gradients are averaged across ranks.
///
/// Each rank reads from its graph which buckets it will fill, and in what order. The ranks merge these into one order,
/// and the scheduler's thread sends each message, of one bucket or a few, as soon as it and those before it are full.
/// When autograd has finished, they compare which parameters really got a gradient, and send whatever that leaves.
/// Sparse gradients go last, each on its own.
class Reduction {
 public:
  enum class Pace : std::uint8_t {
    kAtTheEnd,  ///< Quicker for models of one bucket.
    kOverlapped,
    kOneAtATime,  ///< Overlapped, but backward waits for one bucket before it hands over the next, to bound memory.
  };

  Reduction(const Mesh& mesh, std::span<const std::shared_ptr<Bucket>> buckets, const Call& call, Pace pace);
  Reduction(const Reduction&) = delete;
  Reduction& operator=(const Reduction&) = delete;
  ~Reduction() = default;

  /// `due` gives the parameters in backward order, and is called only if that matters.
  void start(c10::function_ref<std::vector<const Parameter*>()> due);
  void on_gradient(Parameter& parameter);
  at::Tensor place_for_gradient(const Parameter& parameter);
  /// Takes this rank's facts, and returns those of all.
  BackwardFacts finish(const BackwardFacts& own);
  /// Must follow any exception, from this object or from autograd.
  void abandon(const std::string& cause);

 private:
  struct Slot {
    std::shared_ptr<Bucket> bucket;
    int awaited = 0;
    /// Those whose gradients are being computed in the bucket, so that it must not leave.
    std::vector<const Parameter*> placed = {};
    bool sealed = false;
    bool grew_after_sealing = false;
    // The scheduler's thread owns these two until it is drained.
    bool sendable = false;
    bool sent = false;
  };

  using Message = std::span<Slot* const>;

  /// Sends zeros unless it is `ready`.
  void send(Message message, bool ready);
  void agree_on_order(const at::Tensor& turns);
  void seal(Slot& slot);
  void send_in_order();
  /// For each bucket: whether it grew after sealing, which of its parameters have a dense gradient, and which a sparse.
  [[nodiscard]] std::vector<std::int32_t> own_flags() const;
  /// Takes the maxima of all ranks' flags.
  void finish_bucket(Slot& slot, bool grew, std::span<const std::int32_t> dense, std::span<const std::int32_t> sparse);
  [[nodiscard]] Call end_call() const { return {"the end of " + call_.what, call_.site}; }

  const Mesh& mesh_;
  Group& data_;
  TransferScheduler& scheduler_;
  Call call_;
  Pace pace_;
  std::vector<Slot> slots_;
  std::vector<Slot*> order_;
  std::vector<Message> messages_;  // runs of `order_`, which the scheduler takes for its buckets
  std::size_t sendable_ = 0;       // how many of those
  std::uint64_t last_ticket_ = 0;
  std::size_t sent_by_last_ticket_ = 0;
  std::size_t released_ = 0;
};

}  // namespace heddle
