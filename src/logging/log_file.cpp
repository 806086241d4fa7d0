#include "logging/log_file.h"

#include <heddle/error.h>
#include <sys/file.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <map>
#include <mutex>
#include <system_error>

#include "base/text.h"
#include "os/descriptor.h"
#include "os/platform.h"

namespace heddle {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const char* action, const fs::path& path, int code = errno) {
  throw Error(concat("[log] Cannot ", action, " ", path.string(), ": ", std::generic_category().message(code), "."));
}

Descriptor write_at_end(const fs::path& path, int flags, std::string_view bytes) {
  Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666));
  if (!file) fail("write", path);
  const off_t start = lseek(file.get(), 0, SEEK_END);
  if (!write_all(file.get(), bytes)) {
    const int code = errno;
    [[maybe_unused]] const int best_effort = ftruncate(file.get(), start);
    fail("write", path, code);
  }
  return file;
}

}  // namespace

std::string read_log_file(const fs::path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && (errno == ENOENT || errno == ENOTDIR)) return {};
  if (!file) fail("read", path);
  std::string bytes;
  std::array<char, 1 << 16> block{};
  while (const ssize_t count = read(file.get(), block.data(), block.size())) {
    if (count < 0 && errno != EINTR) fail("read", path);
    bytes.append(block.data(), std::max<ssize_t>(count, 0));
  }
  return bytes;
}

void append_to_log_file(const fs::path& path, std::string_view bytes) { write_at_end(path, O_APPEND, bytes); }

void replace_log_file(const fs::path& path, std::string_view bytes) {
  const fs::path draft = path.parent_path() / ".draft";  // a name that TensorBoard passes over
  if (!platform::flush_to_disk(write_at_end(draft, O_TRUNC, bytes).get())) fail("write", draft);
  if (std::rename(draft.c_str(), path.c_str()) != 0) fail("replace", path);
}

std::shared_ptr<void> lock_log_file(const fs::path& path) {
  struct Held {
    std::mutex mutex;
    std::map<fs::path, std::weak_ptr<void>> locks;
  };
  static auto* const kHeld = new Held;  // a log may be opened at the exit
  const std::scoped_lock guard(kHeld->mutex);
  std::weak_ptr<void>& held = kHeld->locks[fs::weakly_canonical(path)];
  if (auto lock = held.lock()) return lock;
  auto file = std::make_shared<Descriptor>(write_at_end(path, 0, ""));
  // Any other failure means a filesystem without locks.
  if (flock(file->get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return nullptr;
  held = file;
  return file;
}

}  // namespace heddle
