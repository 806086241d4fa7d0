#include <heddle/fabric.h>

#include "base/describe.h"
#include "base/text.h"
#include "device/memory.h"
#include "device/timeline.h"
#include "step/clip.h"
#include "step/runtime.h"

namespace heddle {
namespace {

/// A loop may see an infinite norm and throw the gradients away without a step. The scale must still come down.
void notice_discarded_overflows(detail::Runtime& job, LossScaler& scaler) {
  for (const auto& optimizer : job.optimizers) {
    OptimizedSet& parameters = *optimizer.lock();
    if (!std::exchange(parameters.awaits_step, false)) continue;
    const at::Tensor before = parameters.overflowed();
    if (before.is_cpu() && !before.item<bool>()) continue;
    parameters.note_overflow();
    scaler.note_discarded(before & ~parameters.overflowed());
  }
}

void note_overflows(detail::Runtime& job) {
  for (const auto& optimizer : job.optimizers) {
    optimizer.lock()->note_overflow();
    optimizer.lock()->awaits_step = true;
  }
  if (!job.optimizers.empty()) return;
  OptimizedSet everything(job.models, job.device);
  everything.refresh(job.models.parameters());
  everything.note_overflow();
  if (everything.overflowed().item<bool>()) {
    throw UsageError(
        "[backward] A gradient overflowed, as they do now and then under 16-mixed, and no optimizer is set "
        "up to skip the step. Write auto optimizer = fabric.setup(torch::optim::Adam(...)).");
  }
}

}  // namespace

void Fabric::backward(const torch::Tensor& loss, BackwardOptions options, CallSite site) try {
  if (!loss.defined() || loss.numel() != 1) {
    throw UsageError(concat("[backward] The loss must be one number, but it is ",
                            loss.defined() ? describe(loss) : "undefined", ". Reduce it first, as in loss.mean()."));
  }
  std::optional<TimedPhase> timed(Phase::kBackward);
  detail::Runtime& job = *runtime_;
  std::erase_if(job.optimizers, [](const auto& optimizer) { return optimizer.expired(); });
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (job.scaler) {
    notice_discarded_overflows(job, *job.scaler);
    job.scaler->update_scale();
  }
  const Call call{"backward in its loader's epoch " + std::to_string(job.data_order.epoch), site};
  // Either alarm reaches the other ranks with the gradients, so that all stop in the same step.
  const bool hopeless = job.scaler && options.sync && job.scaler->has_heard_it_is_hopeless();
  const std::optional<int> alarm = hopeless ? global_rank() : job.loss_check.inspect(loss);
  const auto non_finite_on = job.models.backward(loss, alarm, options.sync, call, [&] {
    if (job.scaler) {
      job.scaler->backward(loss, options.retain_graph, job.models.parameters());
    } else {
      loss.backward({}, options.retain_graph);
    }
  });
  ++job.backward_passes;
  if (job.scaler && non_finite_on) LossScaler::give_up();
  if (!options.sync) return;
  job.loss_check.conclude_step(non_finite_on, site);
  if (job.scaler) note_overflows(job);
  ++job.steps;
  timed.reset();
  if (job.profile) job.profile->end_step(*job.mesh.world, site);
} catch (c10::Error& error) {
  explain_if_out_of_memory(error, device());
  throw;
}

torch::Tensor Fabric::clip_gradients(torch::optim::Optimizer& optimizer, const ClipOptions& options, CallSite site) {
  const TimedPhase timed(Phase::kOptimizer);
  OptimizedSet parameters(runtime_->models, device());
  parameters.refresh(optimizer);
  return clip(parameters, options, site);
}

}  // namespace heddle
