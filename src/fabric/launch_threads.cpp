#include <c10/util/ScopeExit.h>
#include <heddle/fabric.h>

#include <mutex>
#include <random>

#include "base/exception_text.h"
#include "base/text.h"
#include "comm/device_backend.h"
#include "comm/device_connections.h"
#include "compat/autograd_graph.h"
#include "compat/generators.h"
#include "device/stream.h"
#include "fabric/job_plan.h"
#include "fabric/process_settings.h"
#include "fabric/start_rank.h"
#include "launch/background_task.h"
#include "launch/thread_job.h"
#include "os/standard_streams.h"

namespace heddle::detail {
namespace {

/// It may set environment variables, which is not safe once the ranks are reading them.
void prepare_device_backend(const JobPlan& plan) {
  if (!plan.context.uses_device_backend || plan.ranks == 1) return;
  CommContext context = plan.context;
  context.device_interface = device_interface_for(plan, Roster().address);
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  device_backend_of(plan.devices[0].type()).value().prepare(context);
}

/// A rank that has thrown lets its last save end before it tells the others, who would give that save up.
void finish_save_after_failure(TaskList& tasks, int rank) {
  try {
    tasks.finish(BackgroundTask::Kind::kSave);
  } catch (...) {
    if (rank == 0) notice(text_of(std::current_exception()));
  }
}

void run_as_rank(ThreadJob& job, int rank, JobPlan plan, const RankFunction& function) {
  std::random_device entropy;
  const at::Generator generator = make_cpu_generator((std::uint64_t{entropy()} << 32) | entropy());
  const GeneratorScope draws(generator);
  // Autograd has one thread for each device. A pass that waits there for other ranks would hold up the host's passes
  // and those of other jobs, and could deadlock with them.
  keep_backward_on_this_thread();
  const auto tasks = plan.context.tasks = std::make_shared<TaskList>();
  const auto end = c10::make_scope_exit([&] { tasks->end(); });
  {
    const std::shared_ptr<Runtime> runtime = start_rank(std::move(plan), job.membership_of(rank));
    runtime->generator = generator;
    try {
      Fabric fabric = Runtime::fabric_of(runtime);
      function(fabric, rank);
      runtime->verdict.settle();  // an accelerator may not have reported its last loss yet
      tasks->finish();
      // The host may read the result on any stream, and the other ranks need this one's last kernels.
      if (!job.has_failed()) Event(runtime->device).synchronize();
    } catch (...) {
      finish_save_after_failure(*tasks, rank);
      job.fail(rank, std::current_exception());  // before the runtime ends, which may wait for the others
    }
  }
  if (!job.has_failed()) tasks->finish();
}

}  // namespace

void launch_threads(Options options, const RankFunction& function) {
  reserve_standard_streams();
  JobPlan plan = plan_job(std::move(options), RanksAre::kThreads);
  const SettingsClaim settings(plan);
  prepare_device_backend(plan);
  const auto connections = plan.context.device_connections = std::make_shared<DeviceConnections>();
  const auto abort_after_failure = [&] {
    try {
      connections->abort_all();
    } catch (...) {
      notice("The failed job's devices could not be disconnected: " + text_of(std::current_exception()));
    }
  };
  ThreadJob job(plan.ranks, plan.timeouts.watchdog);
  try {
    job.run([&](int rank) { run_as_rank(job, rank, plan, function); }, abort_after_failure);
  } catch (...) {
    abort_after_failure();
    throw;
  }
  connections->abort_all();
}

}  // namespace heddle::detail
