#pragma once

#include <functional>

#include "checkpoint/file.h"

namespace heddle::checkpoint {

/// Has `write` fill a new file, and then renames that into place, so that `path` holds the old file or the new one,
/// whole. A link stays, and the file that it leads to is replaced. The new file has the permissions of the old.
///
/// A file that is there must be empty, or be `what`, as `is_replaceable` tells.
void replace_file(const fs::path& path, const char* what, bool (*is_replaceable)(const fs::path&),
                  const std::function<void(File&)>& write);

}  // namespace heddle::checkpoint
