#pragma once

#include "state/archive.h"
#include "step/runtime.h"

namespace heddle::detail {

/// What is saved without being asked for: random generators, the loaders' seed and the loss scale. Its keys start
/// with '/', which no name in a State can. `same_ranks` says whether each rank finds its own generators.
void transfer_job_state(Archive& archive, Runtime& job, bool same_ranks);

}  // namespace heddle::detail
