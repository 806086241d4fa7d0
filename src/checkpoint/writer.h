#pragma once

#include <heddle/checkpoint.h>

#include "checkpoint/file.h"
#include "checkpoint/share.h"
#include "comm/group.h"

namespace heddle::checkpoint {

/// Every rank writes its share, and then rank 0 commits them all. Collective. `path` must be `resolved`.
void write_checkpoint(Group& group, const fs::path& path, const Share& share, const SaveOptions& options,
                      CallSite site);

}  // namespace heddle::checkpoint
