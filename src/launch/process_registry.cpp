#include "launch/process_registry.h"

#include <heddle/error.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <utility>
#include <vector>

#include "base/exception_text.h"
#include "launch/job.h"
#include "os/owning_process.h"

namespace heddle {

struct BackgroundTask::Entry {
  Kind kind;
  std::function<void()> finish;   // null once the task has been destroyed
  std::exception_ptr error = {};  // from the task's destructor
  OwningProcess owner = {};
  std::mutex mutex = {};
};

namespace {

struct ProcessRegistry {
  std::atomic<Job*> job = nullptr;
  std::atomic<pid_t> process_with_tasks = 0;  // spares a forked child the mutex, which may have been held at the fork
  std::mutex mutex;                           // never held while a task finishes
  std::vector<std::shared_ptr<BackgroundTask::Entry>> tasks;
};

ProcessRegistry& process_registry() {
  static auto* const kRegistry = new ProcessRegistry;  // never freed: exit handlers and the watchdog need it to the end
  return *kRegistry;
}

std::vector<std::shared_ptr<BackgroundTask::Entry>> listed_tasks() {
  if (process_registry().process_with_tasks != getpid()) return {};
  const std::scoped_lock lock(process_registry().mutex);
  return process_registry().tasks;
}

void unlist(const std::shared_ptr<BackgroundTask::Entry>& entry) {
  const std::scoped_lock lock(process_registry().mutex);
  std::erase(process_registry().tasks, entry);
}

std::exception_ptr error_of(const std::function<void()>& work) {
  try {
    work();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

/// Returns the error that has not been reported yet, if there is one.
std::exception_ptr finish_task(const std::shared_ptr<BackgroundTask::Entry>& entry) {
  if (!entry->owner.is_this_one()) return nullptr;
  const std::scoped_lock lock(entry->mutex);
  if (entry->finish) return error_of(entry->finish);
  unlist(entry);
  return std::exchange(entry->error, nullptr);
}

}  // namespace

Job* registered_job() { return process_registry().job; }

Job& register_job(std::unique_ptr<Job> job) {
  process_registry().job = job.release();
  return *registered_job();
}

BackgroundTask::BackgroundTask(Kind kind, std::function<void()> finish) : entry_(new Entry{kind, std::move(finish)}) {
  // Registered for each task, so that it runs before the destructors of all static objects that exist by now.
  if (std::atexit(finish_all_at_exit) != 0) throw Error("Cannot register the exit handler that background work needs.");
  const std::scoped_lock lock(process_registry().mutex);
  process_registry().process_with_tasks = getpid();
  process_registry().tasks.push_back(entry_);
}

BackgroundTask::~BackgroundTask() {
  if (!entry_->owner.is_this_one()) return;
  const std::scoped_lock lock(entry_->mutex);
  entry_->error = error_of(std::exchange(entry_->finish, nullptr));
  if (!entry_->error) unlist(entry_);
}

void BackgroundTask::finish_all(Kind kind) {
  for (const auto& entry : listed_tasks()) {
    if (entry->kind != kind) continue;
    if (const std::exception_ptr error = finish_task(entry)) std::rethrow_exception(error);
  }
}

void BackgroundTask::finish_all_at_exit() {
  std::string causes;
  for (const auto& entry : listed_tasks()) {
    if (const std::exception_ptr error = finish_task(entry)) causes += (causes.empty() ? "" : "\n") + text_of(error);
  }
  if (!causes.empty()) exit_with_job_failure(causes);
}

}  // namespace heddle
