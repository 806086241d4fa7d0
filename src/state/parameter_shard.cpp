#include "state/parameter_shard.h"

#include "parallel/bucket.h"

namespace heddle {

using checkpoint::Holding;

Holding holding_of_state(const Parameter& parameter, const at::Tensor& values, c10::ScalarType dtype, bool sharded) {
  Holding holding{.dtype = dtype,
                  .shape = {parameter.sizes.begin(), parameter.sizes.end()},
                  .parts = {},
                  .kind = Holding::Kind::kOptimizerState,
                  .sharded = sharded,
                  .divided = parameter.divided.has_value()};
  if (values.defined()) {
    holding.parts = sharded ? checkpoint::parts_of_range(values, parameter.bucket->overlap(parameter).in_parameter,
                                                         parameter.sizes, parameter.strides)
                            : checkpoint::hold_whole(values).parts;
  }
  if (const auto& division = parameter.divided) {
    holding.shape[division->dim] = division->whole_size;
    for (checkpoint::Part& part : holding.parts) part.offset[division->dim] += division->start;
  }
  return holding;
}

Holding holding_of(const at::Tensor& tensor) {
  const Parameter* parameter = Parameter::of(tensor);
  if (parameter == nullptr) return checkpoint::hold_whole(tensor);
  const Bucket& bucket = *parameter->bucket;
  const at::Tensor shard = bucket.weights ? bucket.weights->only_shard() : at::Tensor();
  // Inside with_full_parameters a divided layer is whole again.
  const bool in_parts = shard.defined() || (parameter->divided && tensor.sizes() == c10::IntArrayRef(parameter->sizes));
  Holding holding = in_parts ? holding_of_state(*parameter, shard.defined() ? bucket.piece(shard, *parameter) : tensor,
                                                tensor.scalar_type(), shard.defined())
                             : checkpoint::hold_whole(tensor);
  holding.kind = Holding::Kind::kParameter;
  holding.sanity = checkpoint::Sanity::kFinite;
  return holding;
}

}  // namespace heddle
