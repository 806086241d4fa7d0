#include "checkpoint/replace_file.h"

#include "base/unique_digits.h"

namespace heddle::checkpoint {
namespace {

void require_replaceable(const fs::path& path, const char* what, bool (*is_replaceable)(const fs::path&)) {
  if (!fs::exists(path)) return;
  try {
    if (fs::is_regular_file(path) && (fs::is_empty(path) || is_replaceable(path))) return;
  } catch (const Inaccessible&) {
    throw;
  } catch (const CheckpointError&) {  // NOLINT(bugprone-empty-catch)
  }
  throw CheckpointError(
      concat(path.string(), " holds something other than ", what, ", which Heddle does not overwrite."));
}

/// The file need not exist yet. `fs::exists` has thrown by now if the links form a loop.
fs::path behind_links(fs::path path) {
  while (fs::is_symlink(path)) path = path.parent_path() / fs::read_symlink(path);
  return path;
}

/// Beside `path`, in place of any that a killed write left there.
File create_partial_file(const fs::path& path) {
  const std::string prefix = concat('.', path.filename().string(), ".heddle-partial-");
  for (const fs::path& sibling : fs::directory_iterator(path.parent_path())) {
    if (sibling.filename().string().starts_with(prefix) && File::open(sibling, File::Links::kRefuse).try_lock())
      fs::remove(sibling);
  }
  File file = File::create(path.parent_path() / (prefix + unique_digits()));
  std::ignore = file.try_lock();
  return file;
}

}  // namespace

void replace_file(const fs::path& path, const char* what, bool (*is_replaceable)(const fs::path&),
                  const std::function<void(File&)>& write) {
  require_replaceable(path, what, is_replaceable);
  const fs::path target = behind_links(path);
  create_folders_durably(target.parent_path());
  File file = create_partial_file(target);
  try {
    file.take_permissions_of(target);
    write(file);
    file.flush_to_disk();
    rename_durably(file.path(), target);
  } catch (...) {
    std::error_code renamed;
    fs::remove(file.path(), renamed);
    throw;
  }
}

}  // namespace heddle::checkpoint
