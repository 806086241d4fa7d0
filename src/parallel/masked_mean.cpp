#include "parallel/masked_mean.h"

#include <ATen/ATen.h>
#include <heddle/error.h>

#include "base/describe.h"
#include "base/text.h"
#include "device/copy.h"

namespace heddle {

at::Tensor masked_mean(Group& group, const at::Tensor& values, const at::Tensor& mask, CallSite site) {
  if (!values.defined() || !mask.defined()) throw UsageError("[masked_mean] The values or the mask are undefined.");
  if (values.is_complex() || !at::is_expandable_to(mask.sizes(), values.sizes())) {
    throw UsageError(concat("[masked_mean] The mask must broadcast to the shape of real values, but the values are ",
                            describe(values), " and the mask is ", describe(mask), "."));
  }
  const c10::ScalarType dtype = values.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  const at::Tensor kept = upload(mask, values.device()).to(at::kBool).expand_as(values);
  // Selected, not multiplied, so that a masked-out NaN counts for nothing.
  const at::Tensor sum = at::where(kept, values.to(dtype), 0).sum();
  const at::Tensor totals = at::stack({sum.detach(), kept.sum().to(dtype)});
  group.agree({std::string("masked_mean in ") + c10::toString(dtype), site});
  group.all_reduce(totals, Reduce::kSum);

  const at::Tensor count = totals[1].clamp_min(1);
  if (group.size() == 1) return sum / count;
  // The second term is zero in value. Its gradient is this rank's part, scaled up to survive the averaging.
  return (totals[0] + ((sum - sum.detach()).nan_to_num(0) * group.size())) / count;
}

}  // namespace heddle
