#include "parallel/tensor/exchange.h"

#include <torch/autograd.h>

#include "base/describe.h"

namespace heddle {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct GroupCapsule final : torch::CustomClassHolder {
  explicit GroupCapsule(std::shared_ptr<Group> held) : group(std::move(held)) {}
  std::shared_ptr<Group> group;
};

struct Exchange : torch::autograd::Function<Exchange> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const std::shared_ptr<Group>& group,
                            bool sums) {
    context->saved_data["group"] = c10::IValue::make_capsule(c10::make_intrusive<GroupCapsule>(group));
    context->saved_data["sums"] = sums;
    if (!sums) return input.view_as(input);
    at::Tensor sum = input.clone(at::MemoryFormat::Contiguous);
    const auto admitted = group->gate()->admit_pass();
    group->agree({"a layer's sum of " + describe(sum)});
    group->all_reduce(sum, Reduce::kSum);
    return sum;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto capsule = c10::static_intrusive_pointer_cast<GroupCapsule>(context->saved_data["group"].toCapsule());
    return {apply(gradients[0], capsule->group, !context->saved_data["sums"].toBool()), {}, {}};
  }
};

}  // namespace

at::Tensor fan_out(const at::Tensor& same, const std::shared_ptr<Group>& group) {
  return Exchange::apply(same, group, false);
}

at::Tensor sum_parts(const at::Tensor& part, const std::shared_ptr<Group>& group) {
  return Exchange::apply(part, group, true);
}

}  // namespace heddle
