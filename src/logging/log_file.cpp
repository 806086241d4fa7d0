#include "logging/log_file.h"

#include <c10/util/ScopeExit.h>
#include <heddle/error.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <map>
#include <mutex>
#include <system_error>
#include <utility>

#include "base/text.h"
#include "os/platform.h"
#include "os/standard_streams.h"

namespace heddle {
namespace {

thread_local const std::shared_ptr<TaskList>* locking_rank = nullptr;

namespace fs = std::filesystem;

constexpr std::size_t kLogBlockBytes = std::size_t{1} << 20;

[[noreturn]] void fail(const char* action, const fs::path& path, int code = errno) {
  throw Error(concat("[log] Cannot ", action, " ", path.string(), ": ", std::generic_category().message(code), "."));
}

/// Without O_NONBLOCK, opening a pipe would wait for ever.
Descriptor open_log_file(const fs::path& path, int flags) {
  return Descriptor(above_standard_streams(open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)));
}

Descriptor write_at_end(const fs::path& path, int flags, std::string_view bytes) {
  Descriptor file = open_log_file(path, O_WRONLY | O_CREAT | flags);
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

void refuse_log_file(const fs::path& path, const std::string& problem) {
  throw Error(concat("[log] Cannot go on with ", path.string(), ": ", problem, ". Repair it, or move it away."));
}

LogReader::LogReader(fs::path path) : path_(std::move(path)), file_(open_log_file(path_, O_RDONLY)) {
  if (!file_ && (errno == ENOENT || errno == ENOTDIR)) return;
  struct stat status = {};
  if (!file_ || fstat(file_.get(), &status) != 0) fail("read", path_);
  if (!S_ISREG(status.st_mode)) refuse_log_file(path_, "it is not a regular file");
}

bool LogReader::read_more() {
  if (!file_) return false;
  bytes_.erase(0, std::exchange(consumed_, 0));
  const std::size_t before = bytes_.size();
  bytes_.resize(before + kLogBlockBytes);
  ssize_t count = 0;
  while ((count = read(file_.get(), &bytes_[before], kLogBlockBytes)) < 0) {
    if (errno != EINTR) fail("read", path_);
  }
  bytes_.resize(before + count);
  return count > 0;
}

LogDraft::LogDraft(fs::path path)
    : path_(std::move(path)),
      draft_(path_.parent_path() / ".draft"),  // a name that TensorBoard passes over
      file_(write_at_end(draft_, O_TRUNC, "")) {}

LogDraft::~LogDraft() {
  if (file_) unlink(draft_.c_str());
}

void LogDraft::append(std::string_view bytes) {
  unwritten_ += bytes;
  if (unwritten_.size() >= kLogBlockBytes) write_unwritten();
}

void LogDraft::write_unwritten() {
  if (!write_all(file_.get(), unwritten_)) fail("write", draft_);
  unwritten_.clear();
}

void LogDraft::commit() {
  write_unwritten();
  if (!platform::flush_to_disk(file_.get())) fail("write", draft_);
  if (std::rename(draft_.c_str(), path_.c_str()) != 0) fail("replace", path_);
  file_ = {};
}

std::string read_log_file(const fs::path& path) {
  LogReader file(path);
  while (file.read_more()) {
    if (file.window().size() > kMostLogPieceBytes)
      refuse_log_file(path, concat("it has more than ", kMostLogPieceBytes, " bytes"));
  }
  return std::string(file.window());
}

void append_to_log_file(const fs::path& path, std::string_view bytes) { write_at_end(path, O_APPEND, bytes); }

void replace_log_file(const fs::path& path, std::string_view bytes) {
  LogDraft draft(path);
  draft.append(bytes);
  draft.commit();
}

void lock_log_files_for(const std::shared_ptr<TaskList>& tasks, const std::function<void()>& open) {
  const auto leave = c10::make_scope_exit([outer = std::exchange(locking_rank, &tasks)] { locking_rank = outer; });
  open();
}

std::shared_ptr<void> lock_log_file(const fs::path& path) {
  struct Lock {
    std::weak_ptr<void> file;
    std::weak_ptr<TaskList> rank;
  };
  struct Held {
    std::mutex mutex;
    std::map<fs::path, Lock> locks;
  };
  static auto* const kHeld = new Held;  // a log may be opened at the exit
  const std::scoped_lock guard(kHeld->mutex);
  std::erase_if(kHeld->locks, [](const auto& entry) { return entry.second.file.expired(); });
  auto& [held, rank] = kHeld->locks[fs::weakly_canonical(path)];
  const std::shared_ptr<TaskList> own = locking_rank != nullptr ? *locking_rank : nullptr;
  if (const auto other = rank.lock(); other && other != own && !other->has_ended()) return nullptr;
  rank = own;
  if (auto lock = held.lock()) return lock;
  auto file = std::make_shared<Descriptor>(write_at_end(path, 0, ""));
  // Any other failure means a filesystem without locks.
  if (flock(file->get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return nullptr;
  held = file;
  return file;
}

}  // namespace heddle
