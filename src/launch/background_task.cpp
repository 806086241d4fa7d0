#include "launch/background_task.h"

#include <heddle/error.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "base/exception_text.h"
#include "base/text.h"
#include "launch/process_registry.h"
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

std::exception_ptr error_of(const std::function<void()>& work) {
  try {
    work();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace

BackgroundTask::BackgroundTask(Kind kind, std::function<void()> finish, std::shared_ptr<TaskList> list)
    : list_(std::move(list)), entry_(new Entry{kind, std::move(finish)}) {
  if (!list_) {
    list_ = tasks_of_process();
    // Registered for each task, so that it runs before the destructors of all static objects that exist by now.
    if (std::atexit(finish_tasks_at_exit) != 0)
      throw Error("Cannot register the exit handler that background work needs.");
  }
  list_->add(entry_);
}

BackgroundTask::~BackgroundTask() {
  if (!entry_->owner.is_this_one()) return;
  const std::scoped_lock lock(entry_->mutex);
  entry_->error = error_of(std::exchange(entry_->finish, nullptr));
  if (!entry_->error) list_->remove(entry_);
}

TaskList::~TaskList() {
  if (const std::string errors = finish_and_describe_errors(); !errors.empty()) notice(errors);
}

void TaskList::finish(std::optional<BackgroundTask::Kind> kind) {
  for (const EntryPointer& entry : entries()) {
    if (kind && entry->kind != kind) continue;
    if (const std::exception_ptr error = finish_one(entry)) std::rethrow_exception(error);
  }
}

std::string TaskList::finish_and_describe_errors() {
  std::vector<std::string> errors;
  for (const EntryPointer& entry : entries()) {
    if (const std::exception_ptr error = finish_one(entry)) errors.push_back(text_of(error));
  }
  return join(errors, "\n");
}

void TaskList::add_straggler(std::future<void> done) {
  const std::scoped_lock lock(mutex_);
  stragglers_.push_back(std::move(done));
}

void TaskList::end() {
  std::unique_lock lock(mutex_);
  const std::vector<std::future<void>> stragglers = std::exchange(stragglers_, {});
  lock.unlock();
  for (const std::future<void>& done : stragglers) {
    if (done.wait_for(std::chrono::seconds(1)) == std::future_status::timeout)
      notice("[launch] Waiting for a loader's worker, which is still in the dataset after the loader's timeout.");
    done.wait();
  }
  has_ended_ = true;
}

void TaskList::add(EntryPointer entry) {
  const std::scoped_lock lock(mutex_);
  process_ = getpid();
  entries_.push_back(std::move(entry));
}

void TaskList::remove(const EntryPointer& entry) {
  const std::scoped_lock lock(mutex_);
  std::erase(entries_, entry);
}

std::vector<TaskList::EntryPointer> TaskList::entries() {
  if (process_ != getpid()) return {};
  const std::scoped_lock lock(mutex_);
  return entries_;
}

std::exception_ptr TaskList::finish_one(const EntryPointer& entry) {
  if (!entry->owner.is_this_one()) return nullptr;
  const std::scoped_lock lock(entry->mutex);
  if (entry->finish) return error_of(entry->finish);
  remove(entry);
  return std::exchange(entry->error, nullptr);
}

}  // namespace heddle
