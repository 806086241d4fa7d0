#include "checkpoint/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "os/descriptor.h"
#include "os/platform.h"
#include "os/standard_streams.h"

namespace heddle::checkpoint {
namespace {

constexpr std::uint64_t kWritebackBytes = std::uint64_t{8} << 20;

[[noreturn]] void fail(std::string_view action, const fs::path& path) {
  const int error = errno;
  const std::string cause =
      error == ELOOP ? "it is a link, which could lead out of its folder" : std::generic_category().message(error);
  const std::string text = concat("Cannot ", action, " ", path.string(), ": ", cause, ".");
  if (action == "read" && (error == ENOENT || error == EIO)) throw Damaged(text);
  if (action == "read" && (error == EACCES || error == EPERM || error == ELOOP)) throw Inaccessible(text);
  throw CheckpointError(text);
}

}  // namespace

File::File(fs::path path, int flags, const char* action)
    : path_(std::move(path)), descriptor_(above_standard_streams(::open(path_.c_str(), flags | O_CLOEXEC, 0666))) {
  if (descriptor_ < 0) fail(action, path_);
}

File File::open(const fs::path& path, Links links) {
  // Without O_NONBLOCK, opening a pipe would wait for ever.
  File file(path, O_RDONLY | O_NONBLOCK | (links == Links::kRefuse ? O_NOFOLLOW : 0), "read");
  struct stat status = {};
  if (fstat(file.descriptor_, &status) != 0) fail("read", path);
  if (!S_ISREG(status.st_mode)) malformed("Cannot read ", path.string(), ": it is not a regular file.");
  return file;
}

File File::create(const fs::path& path) { return {path, O_WRONLY | O_CREAT | O_EXCL, "create"}; }

File File::open_folder(const fs::path& path) { return {path, O_RDONLY | O_DIRECTORY, "open"}; }

File::File(File&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      locked_(other.locked_),
      written_(other.written_),
      written_back_(other.written_back_) {}

File::~File() {
  if (descriptor_ < 0) return;
  if (locked_) flock(descriptor_, LOCK_UN);  // a fork may still have the descriptor
  close(descriptor_);
}

std::uint64_t File::size() const {
  struct stat status = {};
  if (fstat(descriptor_, &status) != 0) fail("read", path_);
  return status.st_size;
}

void File::read(std::uint64_t position, void* into, std::size_t bytes) const {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_, static_cast<char*>(into) + done,
                                std::min<std::size_t>(bytes - done, 1 << 30), static_cast<off_t>(position + done));
    if (count == 0) malformed("Cannot read ", path_.string(), ": it is cut short.");
    if (count < 0 && errno != EINTR) fail("read", path_);
    if (count > 0) done += count;
  }
}

std::string File::read(std::uint64_t position, std::size_t bytes) const {
  std::string text(bytes, '\0');
  read(position, text.data(), bytes);
  return text;
}

std::string File::read_all(std::size_t most_bytes) const {
  const std::uint64_t bytes = size();
  if (bytes > most_bytes)
    malformed("Cannot read ", path_.string(), ": it has ", bytes, " bytes, and the limit is ", most_bytes, ".");
  return read(0, bytes);
}

void File::take_permissions_of(const fs::path& path) const {
  struct stat old = {};
  if (stat(path.c_str(), &old) != 0) return;
  // Only root may give a file away, and some filesystems have no modes. Neither is a reason to lose the save.
  if (fchown(descriptor_, old.st_uid, old.st_gid) != 0) {
    [[maybe_unused]] const int refused = fchown(descriptor_, static_cast<uid_t>(-1), old.st_gid);
  }
  fchmod(descriptor_, old.st_mode & 0777);
}

void File::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const std::size_t count = std::min<std::size_t>(bytes.size(), kWritebackBytes);
    if (!write_all(descriptor_, bytes.substr(0, count))) fail("write", path_);
    bytes.remove_prefix(count);
    written_ += count;
    if (written_ - written_back_ >= kWritebackBytes) {
      const std::uint64_t end = written_ / kWritebackBytes * kWritebackBytes;
      platform::start_writeback(descriptor_, written_back_, end - written_back_);
      written_back_ = end;
    }
  }
}

void File::flush_to_disk() const {
  // Some filesystems cannot flush a folder.
  if (!platform::flush_to_disk(descriptor_) && errno != EINVAL && errno != ENOTSUP) fail("write", path_);
}

bool File::try_lock() {
  locked_ = flock(descriptor_, LOCK_EX | LOCK_NB) == 0;
  return locked_ || errno != EWOULDBLOCK;
}

void rename_durably(const fs::path& from, const fs::path& to) {
  const File folder = File::open_folder(to.parent_path());
  if (std::rename(from.c_str(), to.c_str()) != 0) fail("write", to);
  folder.flush_to_disk();
}

void create_folders_durably(const fs::path& path) {
  std::error_code unreadable;
  if (fs::is_directory(path, unreadable) || path == path.parent_path()) return;
  create_folders_durably(path.parent_path());
  if (mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) fail("create the folder", path);
  if (!fs::is_directory(path, unreadable)) throw CheckpointError(concat(path.string(), " is not a folder."));
  File::open_folder(path.parent_path()).flush_to_disk();
}

}  // namespace heddle::checkpoint
