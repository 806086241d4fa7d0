#pragma once

#include <c10/util/FunctionRef.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cluster/job_board.h"
#include "comm/call.h"
#include "comm/comm_context.h"
#include "comm/wait_policy.h"
#include "comm/work_queue.h"

namespace heddle {

/// Watches one rank's rounds and transfers under one `Agreement`. It posts long waits on the board, ends those that
/// can never finish, and turns every failure into a `CommunicationError`. A short wait costs it nothing.
///
/// A failure is final, because the ranks are then out of step.
class WaitMonitor {
 public:
  /// Connections and rounds carry a few bytes, so they are slow only if some rank has not joined them. Devices
  /// may take minutes to connect.
  enum class Kind : std::uint8_t { kConnection, kRound, kDeviceConnection, kTransfer };

  WaitMonitor(const CommContext& context, const std::string& name, std::vector<int> members,
              std::shared_ptr<const WorkQueue> queue);

  /// For the backends that connect `members`, which are global ranks.
  [[nodiscard]] WaitPolicy policy_for(const std::vector<int>& members);

  /// Names what the next operations are for, in errors and on the board.
  void set_call(const Call& call) { call_ = call; }
  [[nodiscard]] const Call& call() const { return call_; }
  void run(Kind kind, c10::function_ref<void()> operation);

  /// The rounds and transfers that this rank has begun. Comparing them between ranks reveals a skipped transfer.
  [[nodiscard]] std::uint64_t rounds() const { return rounds_; }
  [[nodiscard]] std::uint64_t transfers() const { return transfers_; }

  [[nodiscard]] bool has_failed() const { return failure_.has_value(); }
  /// For a cause that only this rank can see. The other ranks' waits end with it too.
  void fail(const std::string& cause);
  /// For a rank that has gone on to the next round without its transfers.
  [[noreturn]] void throw_out_of_step(int rank);
  /// Throws if one of `ranks` has left. A transfer on a device would wait for it unseen.
  void require_present(std::span<const int> ranks);

 private:
  using Clock = std::chrono::steady_clock;

  struct LongWait {
    Clock::time_point start;
    std::optional<Clock::time_point> saw_a_member_gone = {};
    bool posted = false;
    bool posted_as_blocked = false;
    bool warned = false;
  };

  /// `peers` take part in the operation. They and `late` are global ranks.
  void check(std::span<const int> peers, std::optional<int> late, std::chrono::milliseconds waited);
  void require_members_in_step();
  /// The cause behind a broken connection.
  std::string explain(const NetworkError& error);
  [[nodiscard]] std::optional<std::string> why_not_all_are_coming(std::span<const int> ranks) const;
  [[noreturn]] void throw_failure() const;
  [[noreturn]] void time_out(std::optional<int> late) const;
  void post(LongWait& wait);
  void warn() const;

  CommContext context_;
  JobBoard& board_;
  std::shared_ptr<const WorkQueue> queue_;
  std::uint64_t group_;
  std::string failure_key_;
  std::vector<int> members_;
  Call call_ = {"launch"};
  Kind kind_ = Kind::kConnection;
  std::uint64_t rounds_ = 0;
  std::uint64_t transfers_ = 0;
  std::optional<std::string> failure_;
  std::optional<LongWait> wait_;
  Clock::time_point last_check_;
};

}  // namespace heddle
