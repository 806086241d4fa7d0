#include "step/backward.h"

#include "base/describe.h"
#include "base/text.h"
#include "compat/dispatch_keys.h"
#include "device/memory.h"

namespace heddle {

void require_scalar_loss(const at::Tensor& loss) {
  if (!loss.defined() || loss.numel() != 1) {
    throw UsageError(concat("[backward] The loss must be one number, but it is ",
                            loss.defined() ? describe(loss) : "undefined", ". Reduce it first, as in loss.mean()."));
  }
}

void run_backward(detail::Runtime& job, const at::Tensor& loss, BackwardOptions options, CallSite site) {
  require_scalar_loss(loss);
  const auto run = [&] {
    // On the CPU backward runs on this thread, so any other thread in autograd is not part of it.
    const ThreadGate::AutogradAccess access(job.device.is_cpu() ? nullptr : job.mesh.world->gate());
    const auto from = [&](const at::Tensor& seed) { loss.backward(seed, options.retain_graph); };
    const LossScaler* scaler = job.verdict.scaler();
    scaler != nullptr ? scaler->backward(loss, job.models.parameters(), from) : from({});
  };
  run_backward(job, loss, {loss.requires_grad(), [&] { return parameters_in_backward_order(loss); }, run}, options,
               site);
}

void run_backward(detail::Runtime& job, const at::Tensor& loss, const BackwardPass& pass, BackwardOptions options,
                  CallSite site) try {
  std::optional<TimedPhase> timed(std::in_place, job.timeline(), Phase::kBackward);
  const NoAutocastGuard no_autocast;
  const auto warning_filter = job.filter_warnings();  // for modules that are recomputed
  const Call call{"backward in its loader's epoch " + std::to_string(job.data_order.epoch), site};
  BackwardFacts own = job.verdict.before_backward(loss, options.sync);
  own.replica_check = job.replicas.before_backward(loss, options.sync, site);
  const BackwardFacts all = job.models.backward(pass, own, options.sync, call);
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
