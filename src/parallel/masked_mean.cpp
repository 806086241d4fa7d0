#include "parallel/masked_mean.h"

#include <ATen/ATen.h>
#include <heddle/error.h>

#include "base/describe.h"
#include "base/text.h"
#include "device/copy.h"
#include "graph/recorder.h"

namespace heddle {
namespace {

at::Tensor sum_over_ranks(const std::shared_ptr<Group>& group, const at::Tensor& own, CallSite site) {
  if (graph::Recorder* recorder = graph::Recorder::active()) {
    const auto run = [=](graph::Invocation& call) { call.results = {sum_over_ranks(group, call.arguments[0], site)}; };
    const auto stand_in = [](graph::Invocation& call) { call.results = {call.arguments[0].clone()}; };
    return recorder->call({"fabric.masked_mean", run, stand_in}, {own})[0];
  }
  const ThreadGate::Collective turn(group->gate());
  at::Tensor sum = own.clone();
  group->agree({std::string("masked_mean in ") + c10::toString(own.scalar_type()), site});
  group->all_reduce(sum, Reduce::kSum);
  return sum;
}

}  // namespace

at::Tensor masked_mean(const std::shared_ptr<Group>& group, const at::Tensor& values, const at::Tensor& mask,
                       CallSite site) {
  if (!values.defined() || !mask.defined()) throw UsageError("[masked_mean] The values or the mask are undefined.");
  if (values.is_complex() || !at::is_expandable_to(mask.sizes(), values.sizes())) {
    throw UsageError(concat("[masked_mean] The mask must broadcast to the shape of real values, but the values are ",
                            describe(values), " and the mask is ", describe(mask), "."));
  }
  const c10::ScalarType dtype = values.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  const at::Tensor kept = upload(mask, values.device()).to(at::kBool).expand_as(values);
  // Selected, not multiplied, so that a masked-out NaN counts for nothing.
  const at::Tensor sum = at::where(kept, values.to(dtype), 0).sum();
  const at::Tensor totals = sum_over_ranks(group, at::stack({sum.detach(), kept.sum().to(dtype)}), site);

  const at::Tensor count = totals[1].clamp_min(1);
  if (group->size() == 1) return sum / count;
  // The second term is zero in value. Its gradient is this rank's part, scaled up to survive the averaging.
  return (totals[0] + ((sum - sum.detach()).nan_to_num(0) * group->size())) / count;
}

}  // namespace heddle
