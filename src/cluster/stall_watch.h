#pragma once

#include <chrono>
#include <cstdint>

#include "cluster/job_board.h"
#include "cluster/waits.h"

namespace heddle {

/// Reports a stall on the board, once it has lasted too long to be a passing state.
class StallWatch {
 public:
  explicit StallWatch(JobBoard& board) : board_(board) {}

  /// `elapsed` is the time since the last look. A board that is not `up_to_date` shows no stall.
  void look(std::chrono::milliseconds elapsed, bool up_to_date = true);

 private:
  JobBoard& board_;
  Stall stall_ = Stall::kNone;
  std::uint32_t stall_revisions_ = 0;
  std::chrono::milliseconds stall_for_{};
};

}  // namespace heddle
