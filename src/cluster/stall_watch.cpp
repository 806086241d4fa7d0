#include "cluster/stall_watch.h"

#include "base/text.h"

namespace heddle {

void StallWatch::look(std::chrono::milliseconds elapsed, bool up_to_date) {
  using namespace std::chrono_literals;
  // Longer than a change takes to reach the board, from any host.
  constexpr auto kDeadlockCertainty = 1500ms;
  const Stall found = up_to_date ? find_stall(board_) : Stall::kNone;
  std::uint32_t revisions = 0;
  for (int rank = 0; found != Stall::kNone && rank < board_.ranks(); ++rank) revisions += board_.revision_of(rank);
  const bool unchanged = found == stall_ && revisions == stall_revisions_;
  stall_ = found;
  stall_revisions_ = revisions;
  stall_for_ = unchanged ? stall_for_ + elapsed : 0ms;

  if (found == Stall::kDeadlock && stall_for_ >= kDeadlockCertainty) {
    board_.report({1, "the ranks made different calls, and wait for each other:" + list_waits(board_)});
  }
  if (found == Stall::kLostMessages && board_.watchdog() > 0s && stall_for_ >= board_.watchdog()) {
    board_.report(
        {1, concat("every rank has arrived, but no message got through for ", board_.watchdog().count(),
                   " s (the watchdog option): the network that carries collectives is cut off.", list_waits(board_))});
  }
}

}  // namespace heddle
