#pragma once

#include <cstdint>
#include <functional>
#include <memory>

/// The process-wide root from which exit and terminate handlers, which take no arguments, reach the jobs. Jobs own
/// their state and only list it here.
namespace heddle {

class Job;

/// The job of several processes that this process is a rank of, or null. Safe in a terminate handler.
Job* registered_job();
/// A process joins one such job at most, and stays in it until it exits.
Job& register_job(std::unique_ptr<Job> job);

/// Lists work that a job runs on another thread, so that it is finished even if `std::exit` skips the job's destructor.
/// If it fails and nobody has been told, the process fails at its exit. A forked child ignores its parent's tasks.
class BackgroundTask {
 public:
  enum class Kind : std::uint8_t { kSave, kLogging };

  /// `finish` waits for the work and throws its error, once. Any thread may call it, any number of times.
  BackgroundTask(Kind kind, std::function<void()> finish);
  /// Finishes the work. Its error is kept for the next `finish_all`, or for the exit.
  ~BackgroundTask();
  BackgroundTask(const BackgroundTask&) = delete;
  BackgroundTask& operator=(const BackgroundTask&) = delete;

  /// Finishes every job's tasks of one kind, and throws the first error.
  static void finish_all(Kind kind);
  /// Finishes all tasks, and ends the process with a failure if one of them failed.
  static void finish_all_at_exit();

  struct Entry;

 private:
  std::shared_ptr<Entry> entry_;
};

}  // namespace heddle
