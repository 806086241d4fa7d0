#include "step/loss_monitor.h"

#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>
#include <heddle/error.h>

#include <cmath>
#include <utility>

#include "base/text.h"
#include "cluster/job_board.h"

namespace heddle {

LossMonitor::LossMonitor(NonFiniteLoss response, Mesh mesh, c10::Device device)
    : checks_(response != "ignore"), skips_(response == "skip"), mesh_(std::move(mesh)) {
  if (!checks_ || !has_streams(device)) return;
  const c10::InferenceMode writable_anywhere(false);
  in_step_ = at::zeros({}, at::device(device).dtype(at::kFloat));
  unreported_ = in_step_.clone();
}

LossMonitor::~LossMonitor() {
  try {
    if (std::uncaught_exceptions() == 0) settle();
  } catch (const std::exception& error) {
    if (mesh_.world->rank() == 0) notice(error.what());
  }
}

std::optional<int> LossMonitor::inspect(const at::Tensor& loss) {
  if (!checks_ || !loss.is_floating_point()) return std::nullopt;
  if (!is_on_device()) {
    suspects_step_ = suspects_step_ || !std::isfinite(loss.item<double>());
    return suspects_step_ ? std::optional(mesh_.world->rank()) : std::nullopt;
  }
  // Zero times a number is NaN unless that number is finite.
  const at::Tensor non_finite = (upload(loss.detach().reshape({}), in_step_.device()) * 0).isnan();
  in_step_.masked_fill_(non_finite, mesh_.world->size() - mesh_.world->rank());
  suspects_step_ = true;
  return first_non_finite(/*waits=*/false);
}

void LossMonitor::forget_step() {
  if (std::exchange(suspects_step_, false) && is_on_device()) in_step_.zero_();
}

void LossMonitor::forget_step_unless(const at::Tensor& gradients_remain) {
  if (has_streams(gradients_remain.device())) {
    in_step_.masked_fill_(~gradients_remain, 0);
  } else if (!gradients_remain.item<bool>()) {
    forget_step();
  }
}

const at::Tensor& LossMonitor::compare_on_device(CallSite site) {
  mesh_.data->all_reduce(in_step_, Reduce::kMax);
  // If the job is to stop, no later step may change the weights before it has.
  skips_ ? unreported_.copy_(in_step_) : unreported_.clamp_min_(in_step_);
  findings_.push_back({Readback(unreported_), steps_ + 1, site});
  return unreported_;
}

void LossMonitor::end_step(std::optional<int> non_finite_on, CallSite site) {
  ++steps_;
  forget_step();
  if (!non_finite_on) return;
  // On a device, some rank has learnt of a bad loss in an earlier step. Each waits for its own copy, to report
  // together.
  is_on_device() ? settle() : report(*non_finite_on, steps_, site);
}

void LossMonitor::settle() {
  while (const auto rank = first_non_finite(/*waits=*/true)) {
    const Finding finding = findings_.front();
    findings_.pop_front();
    if (!skips_) {
      findings_.clear();
      unreported_.zero_();
    }
    report(*rank, finding.step, finding.site);
  }
}

std::optional<int> LossMonitor::first_non_finite(bool waits) {
  for (; !findings_.empty() && (waits || findings_.front().ranks_from_the_end.has_arrived()); findings_.pop_front()) {
    const auto from_the_end = static_cast<int>(findings_.front().ranks_from_the_end.value());
    if (from_the_end > 0) return mesh_.world->size() - from_the_end;
  }
  return std::nullopt;
}

void LossMonitor::report(int rank, std::int64_t step, CallSite site) const {
  const std::string finding =
      Call{concat("The loss is infinite or NaN on rank ", rank, " in step ", step, " of this run,"), site}.text();
  if (skips_) {
    if (mesh_.world->rank() == 0) notice(finding + ". That step is skipped.");
    return;
  }
  const std::string text = "[backward] " + finding +
                           ". It has not reached the weights. Check the data and the learning rate, and that no rank's "
                           "batch is empty, or set the "
                           "non_finite_loss option to \"skip\".";
  if (const auto& board = mesh_.world->context().board) board->note_error(text);
  throw Error(text);
}

}  // namespace heddle
