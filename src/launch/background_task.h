#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace heddle {

class TaskList;

/// Lists work that a job runs on another thread, so that it is finished even if the job's destructor does not run, and
/// so that its error reaches someone. A forked child ignores its parent's tasks.
class BackgroundTask {
 public:
  enum class Kind : std::uint8_t { kSave, kLogging };

  /// `finish` waits for the work and throws its error, once. Any thread may call it, any number of times.
  /// Without a `list` the task is the process's, which fails at its exit if nobody has been told of the error.
  BackgroundTask(Kind kind, std::function<void()> finish, std::shared_ptr<TaskList> list = {});
  /// Finishes the work. Its error stays on the list.
  ~BackgroundTask();
  BackgroundTask(const BackgroundTask&) = delete;
  BackgroundTask& operator=(const BackgroundTask&) = delete;

  struct Entry;

 private:
  std::shared_ptr<TaskList> list_;
  std::shared_ptr<Entry> entry_;
};

/// The tasks of a process, or of a rank that is a thread. Thread-safe.
class TaskList {
 public:
  TaskList() = default;
  /// Prints the errors that nobody has asked for.
  ~TaskList();
  TaskList(const TaskList&) = delete;
  TaskList& operator=(const TaskList&) = delete;

  /// Finishes the tasks of one kind, or all, and throws the first error.
  void finish(std::optional<BackgroundTask::Kind> kind = {});
  /// Finishes them all, and returns their errors, one to a line.
  [[nodiscard]] std::string finish_and_describe_errors();

  /// For a thread that was left in the program's code, which may use what the caller of `launch` is about to free.
  void add_straggler(std::future<void> done);
  /// Waits for those.
  void end();
  [[nodiscard]] bool has_ended() const { return has_ended_; }

 private:
  friend BackgroundTask;
  using EntryPointer = std::shared_ptr<BackgroundTask::Entry>;

  void add(EntryPointer entry);
  void remove(const EntryPointer& entry);
  [[nodiscard]] std::vector<EntryPointer> entries();
  /// Returns the error that has not been reported yet, if there is one.
  std::exception_ptr finish_one(const EntryPointer& entry);

  std::atomic<pid_t> process_ = 0;  // spares a forked child the mutex, which may have been held at the fork
  std::mutex mutex_;                // never held while a task finishes
  std::vector<EntryPointer> entries_;
  std::vector<std::future<void>> stragglers_;
  std::atomic<bool> has_ended_ = false;
};

}  // namespace heddle
