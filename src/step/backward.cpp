#include "step/backward.h"

#include "base/describe.h"
#include "base/text.h"
#include "compat/dispatch_keys.h"
#include "device/memory.h"

namespace heddle {

void run_backward(detail::Runtime& job, const at::Tensor& loss, BackwardOptions options, CallSite site) try {
  if (!loss.defined() || loss.numel() != 1) {
    throw UsageError(concat("[backward] The loss must be one number, but it is ",
                            loss.defined() ? describe(loss) : "undefined", ". Reduce it first, as in loss.mean()."));
  }
  std::optional<TimedPhase> timed(std::in_place, job.timeline(), Phase::kBackward);
  const NoAutocastGuard no_autocast;
  const Call call{"backward in its loader's epoch " + std::to_string(job.data_order.epoch), site};
  BackwardFacts own = job.verdict.before_backward(loss, options.sync);
  own.replica_check = job.replicas.before_backward(loss, options.sync, site);
  const BackwardFacts all = job.models.backward(loss, own, options.sync, call, [&] {
    // On the CPU backward runs on this thread, so any other thread in autograd is not part of it.
    const ThreadGate::AutogradAccess access(job.device.is_cpu() ? nullptr : job.mesh.world->gate());
    if (const LossScaler* scaler = job.verdict.scaler()) {
      scaler->backward(loss, options.retain_graph, job.models.parameters());
    } else {
      loss.backward({}, options.retain_graph);
    }
  });
  ++job.backward_passes;
  job.replicas.after_backward(all.replica_check);
  job.verdict.after_backward(all, options.sync, site);
  if (!options.sync) return;
  ++job.steps;
  timed.reset();
  if (job.profile) job.profile->end_step(*job.mesh.world, site);
} catch (c10::Error& error) {
  explain_if_out_of_memory(error, job.device);
  throw;
}

}  // namespace heddle
