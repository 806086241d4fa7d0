#pragma once

#include <functional>
#include <string>

#include "comm/group.h"

namespace heddle::checkpoint {

/// Runs `work`, which is local. If it throws on any rank, all throw a `CheckpointError`; a `UsageError` stays one.
void run_on_all_ranks(Group& group, const Call& call, const std::function<void()>& work);

/// The same on rank 0 alone, and returns its text on all.
std::string ask_rank_zero(Group& group, const Call& call, const std::function<std::string()>& work);

}  // namespace heddle::checkpoint
