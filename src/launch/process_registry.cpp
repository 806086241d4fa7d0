#include "launch/process_registry.h"

#include <atomic>

#include "launch/background_task.h"
#include "launch/job.h"

namespace heddle {
namespace {

struct ProcessRegistry {
  std::atomic<Job*> job = nullptr;
  std::shared_ptr<TaskList> tasks = std::make_shared<TaskList>();
};

ProcessRegistry& process_registry() {
  static auto* const kRegistry = new ProcessRegistry;  // never freed: exit handlers and the watchdog need it to the end
  return *kRegistry;
}

}  // namespace

Job* registered_job() { return process_registry().job; }

Job& register_job(std::unique_ptr<Job> job) {
  process_registry().job = job.release();
  return *registered_job();
}

const std::shared_ptr<TaskList>& tasks_of_process() { return process_registry().tasks; }

void finish_tasks_at_exit() {
  const std::string errors = tasks_of_process()->finish_and_describe_errors();
  if (!errors.empty()) exit_with_job_failure(errors);
}

}  // namespace heddle
