#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "launch/background_task.h"
#include "os/descriptor.h"

/// The file operations of the loggers. Each failure is an `Error` that names the file.
namespace heddle {

/// The most that a row of a CSV, all the names of a log together, or the hyperparameters may take.
inline constexpr std::size_t kMostLogPieceBytes = std::size_t{16} << 20;

/// For a file whose contents cannot be used. It stays as it is.
[[noreturn]] void refuse_log_file(const std::filesystem::path& path, const std::string& problem);

/// Reads a file piece by piece, since a log may be larger than memory. A missing file is an empty one.
class LogReader {
 public:
  explicit LogReader(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// What has been read and not yet consumed. It is valid until the next `read_more`.
  [[nodiscard]] std::string_view window() const { return std::string_view(bytes_).substr(consumed_); }
  void consume(std::size_t count) { consumed_ += count; }
  /// Extends the window. False at the end of the file.
  bool read_more();

 private:
  std::filesystem::path path_;
  Descriptor file_;
  std::string bytes_;
  std::size_t consumed_ = 0;
};

/// New contents for a file, written piece by piece. At every instant the path holds the old contents or the new.
class LogDraft {
 public:
  explicit LogDraft(std::filesystem::path path);
  ~LogDraft();
  LogDraft(const LogDraft&) = delete;
  LogDraft& operator=(const LogDraft&) = delete;

  void append(std::string_view bytes);
  void commit();

 private:
  void write_unwritten();

  std::filesystem::path path_;
  std::filesystem::path draft_;
  Descriptor file_;  // none after the commit
  std::string unwritten_;
};

/// The whole of a small file. Empty if there is no such file.
std::string read_log_file(const std::filesystem::path& path);
/// Adds all of `bytes`, or on failure none.
void append_to_log_file(const std::filesystem::path& path, std::string_view bytes);
void replace_log_file(const std::filesystem::path& path, std::string_view bytes);
/// Makes the file, and keeps other processes, and other jobs of threads, from locking it while the result lives. Null
/// if one has it already.
std::shared_ptr<void> lock_log_file(const std::filesystem::path& path);
/// Runs `open`, whose locks belong to the rank of these tasks until that has ended. Null stands for the process.
void lock_log_files_for(const std::shared_ptr<TaskList>& tasks, const std::function<void()>& open);

}  // namespace heddle
