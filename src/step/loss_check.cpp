#include "step/loss_check.h"

#include <ATen/ATen.h>
#include <heddle/error.h>

#include <cmath>
#include <utility>

#include "base/text.h"

namespace heddle {

LossCheck::LossCheck(NonFiniteLoss response, const Mesh& mesh, c10::Device device)
    : checks_(response != "ignore"),
      skips_(response == "skip"),
      on_device_(checks_ && has_streams(device)),
      mesh_(mesh),
      device_(device) {}

LossCheck::~LossCheck() {
  try {
    if (std::uncaught_exceptions() == 0) settle();
  } catch (const std::exception& error) {
    if (mesh_.world->rank() == 0) notice(error.what());
  }
}

std::optional<int> LossCheck::inspect(const at::Tensor& loss) {
  if (!checks_ || !loss.is_floating_point()) return std::nullopt;
  if (!on_device_) {
    found_here_ = found_here_ || !std::isfinite(loss.item<double>());
    return found_here_ ? std::optional(mesh_.world->rank()) : std::nullopt;
  }
  // Times zero, only a finite number is not NaN. Counted from the end, the lowest rank wins a maximum.
  const at::Tensor found = (upload(loss.detach().reshape({}), device_) * 0).isnan() *
                           static_cast<double>(mesh_.world->size() - mesh_.world->rank());
  found_on_device_ =
      found_on_device_.defined() ? at::maximum(found_on_device_, found.to(at::kFloat)) : found.to(at::kFloat);
  return first_bad_verdict(/*waits=*/false);
}

void LossCheck::conclude_step(std::optional<int> non_finite_on, CallSite site) {
  ++steps_;
  found_here_ = false;
  if (on_device_) {
    const at::Tensor found =
        found_on_device_.defined() ? found_on_device_ : at::zeros({}, at::device(device_).dtype(at::kFloat));
    mesh_.data->agree({"backward, comparing losses", site});
    mesh_.data->all_reduce(found, Reduce::kMax);
    found_on_device_ = skips_ ? at::Tensor() : found;
    spoiled_steps_.on_device =
        spoiled_steps_.on_device.defined() ? spoiled_steps_.on_device + (found > 0) : (found > 0).to(at::kInt);
    verdicts_.push_back({Readback(found), steps_, site});
    if (non_finite_on) settle();  // one rank has heard, so all may as well wait
  } else if (non_finite_on) {
    ++spoiled_steps_.on_host;  // also for a program that catches the error and steps
    report(finding(*non_finite_on, steps_, site));
  }
}

void LossCheck::settle() {
  while (const auto rank = first_bad_verdict(/*waits=*/true)) {
    const std::string text = finding(*rank, verdicts_.front().step, verdicts_.front().site);
    verdicts_.pop_front();
    if (!skips_) {
      verdicts_.clear();
      found_on_device_.reset();
    }
    report(text);
  }
}

std::optional<int> LossCheck::first_bad_verdict(bool waits) {
  for (; !verdicts_.empty() && (waits || verdicts_.front().ranks_from_the_end.has_arrived()); verdicts_.pop_front()) {
    const auto from_the_end = static_cast<int>(verdicts_.front().ranks_from_the_end.value());
    if (from_the_end > 0) return mesh_.world->size() - from_the_end;
  }
  return std::nullopt;
}

std::pair<bool, at::Tensor> LossCheck::catch_up(Seen& seen) const {
  const Seen before = std::exchange(seen, spoiled_steps_);
  at::Tensor flag;
  if (seen.on_device.defined())
    flag = before.on_device.defined() ? seen.on_device != before.on_device : seen.on_device != 0;
  return {before.on_host != seen.on_host, flag};
}

std::string LossCheck::finding(int rank, std::int64_t step, CallSite site) const {
  return Call{concat("The loss is infinite or NaN on rank ", rank, " in step ", step, " of this run,"), site}.text();
}

void LossCheck::report(const std::string& finding) const {
  if (skips_) {
    if (mesh_.world->rank() == 0) notice(finding + ". That step is skipped.");
    return;
  }
  const std::string text = "[backward] " + finding +
                           ". It has not reached the weights. Check the data and the learning rate, or set the "
                           "non_finite_loss option to \"skip\".";
  mesh_.world->note_error(text);
  throw Error(text);
}

}  // namespace heddle
