#include "checkpoint/background.h"

#include <heddle/error.h>
#include <unistd.h>

#include <cstdlib>
#include <future>
#include <mutex>
#include <utility>

#include "base/exception_text.h"
#include "base/text.h"
#include "launch/job.h"

namespace heddle::checkpoint {
namespace {

struct Pending {
  std::mutex mutex;
  std::future<void> save;
  pid_t process = 0;  // a fork has the future, but not its thread
};

Pending& pending() {
  static auto* const kPending = new Pending;  // never freed: the exit handler needs it
  return *kPending;
}

void finish_at_exit() {
  try {
    finish_background_save();
  } catch (...) {
    exit_with_job_failure(text_of(std::current_exception()));
  }
}

}  // namespace

void save_in_background(std::function<void()> save) {
  // Later than the job's own handler, and so run before this rank says that it has left.
  static const bool kRegistered = std::atexit(finish_at_exit) == 0;
  if (!kRegistered)
    throw CheckpointError("[save] Cannot register the exit handler that a save in the background needs.");
  const std::scoped_lock lock(pending().mutex);
  pending().process = getpid();
  // The copy of the state is freed as soon as it is written.
  pending().save =
      std::async(std::launch::async, [save = std::move(save)]() mutable { std::exchange(save, nullptr)(); });
}

void finish_background_save() {
  if (pending().process != getpid()) return;
  const std::scoped_lock lock(pending().mutex);
  if (!pending().save.valid()) return;
  try {
    pending().save.get();
  } catch (const CheckpointError& error) {
    throw CheckpointError(concat("A save in the background failed. ", error.what()));
  }
}

}  // namespace heddle::checkpoint
