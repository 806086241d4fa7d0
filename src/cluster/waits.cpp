#include "cluster/waits.h"

#include <map>
#include <vector>

#include "base/text.h"

namespace heddle {

std::string list_by_text(std::span<const int> ranks, std::span<const std::string> texts) {
  std::map<std::string_view, std::vector<int>> ranks_of;
  for (std::size_t i = 0; i < ranks.size(); ++i) ranks_of[texts[i]].push_back(ranks[i]);
  std::string lines;
  for (const std::string& text : texts) {
    if (const auto entry = ranks_of.extract(text)) lines += concat("\n  ", name_ranks(entry.mapped()), ": ", text);
  }
  return lines;
}

bool is_waiting(const JobBoard& board, int rank) {
  return board.state_of(rank) == platform::ProcessState::kRunning && board.wait_of(rank).group != 0;
}

std::string list_waits(const JobBoard& board) {
  std::vector<int> ranks;
  std::vector<std::string> calls;
  for (int rank = 0; rank < board.ranks(); ++rank) {
    if (!is_waiting(board, rank)) continue;
    ranks.push_back(rank);
    calls.push_back("waiting in " + board.wait_of(rank).call);
  }
  return list_by_text(ranks, calls);
}

Stall find_stall(const JobBoard& board) {
  std::map<std::uint64_t, int> waiting_in;
  bool some_group_is_complete = false;
  for (int rank = 0; rank < board.ranks(); ++rank) {
    const Wait wait = board.wait_of(rank);
    if (!wait.blocked || board.state_of(rank) != platform::ProcessState::kRunning) return Stall::kNone;
    if (++waiting_in[wait.group] == wait.group_size) some_group_is_complete = true;
  }
  return some_group_is_complete ? Stall::kLostMessages : Stall::kDeadlock;
}

}  // namespace heddle
