#pragma once

#include <span>
#include <string>

#include "cluster/job_board.h"

/// What the waits on a board add up to.
namespace heddle {

/// A line such as "\n  ranks 0, 2: barrier" for each distinct text. `texts[i]` is that of `ranks[i]`.
std::string list_by_text(std::span<const int> ranks, std::span<const std::string> texts);

[[nodiscard]] bool is_waiting(const JobBoard& board, int rank);
/// Such a line for each call that ranks wait in.
std::string list_waits(const JobBoard& board);

enum class Stall : std::uint8_t {
  kNone,
  /// Every rank waits for ranks that wait elsewhere.
  kDeadlock,
  /// Every rank waits, and some group has all that it needs, so its messages are not getting through.
  kLostMessages,
};
Stall find_stall(const JobBoard& board);

}  // namespace heddle
