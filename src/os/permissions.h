#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

namespace heddle {

/// For a file that will replace the one at `path`, if there is one: gives it that one's mode, owner and group. Only
/// root may give a file away, and some filesystems have no modes, so what is refused is left as it is.
inline void copy_permissions(const std::filesystem::path& path, int descriptor) {
  struct stat old = {};
  if (stat(path.c_str(), &old) != 0) return;
  if (fchown(descriptor, old.st_uid, old.st_gid) != 0) {
    [[maybe_unused]] const int refused = fchown(descriptor, static_cast<uid_t>(-1), old.st_gid);
  }
  fchmod(descriptor, old.st_mode & 0777);
}

}  // namespace heddle
