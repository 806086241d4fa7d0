#pragma once

#include <memory>

/// The process-wide root from which exit and terminate handlers, which take no arguments, reach the jobs. Jobs own
/// their state and only list it here.
namespace heddle {

class Job;
class TaskList;

/// The job of several processes that this process is a rank of, or null. Safe in a terminate handler.
Job* registered_job();
/// A process joins one such job at most, and stays in it until it exits.
Job& register_job(std::unique_ptr<Job> job);

/// The background work of all jobs but those whose ranks are threads.
const std::shared_ptr<TaskList>& tasks_of_process();
/// Finishes those tasks, and ends the process with a failure if one of them failed.
void finish_tasks_at_exit();

}  // namespace heddle
