#pragma once

#include <heddle/checkpoint.h>

#include "checkpoint/file.h"
#include "checkpoint/share.h"
#include "comm/group.h"

namespace heddle::checkpoint {

/// Every rank writes its share, and then rank 0 commits them all. Collective. `path` must be `resolved`.
/// A job is warned of a `keep_last` that matches nothing only once, which `has_warned` remembers.
void write_checkpoint(Group& group, const fs::path& path, const Share& share, const SaveOptions& options,
                      bool& has_warned, CallSite site);

}  // namespace heddle::checkpoint
