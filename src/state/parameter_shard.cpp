#include "state/parameter_shard.h"

#include "parallel/bucket.h"

namespace heddle {

using checkpoint::LocalShard;

LocalShard shard_of_state(const Parameter& parameter, const at::Tensor& values, c10::ScalarType dtype, bool sharded) {
  LocalShard shard{.dtype = dtype,
                   .shape = {parameter.sizes.begin(), parameter.sizes.end()},
                   .parts = {},
                   .kind = LocalShard::Kind::kOptimizerState,
                   .sharded = sharded,
                   .divided = parameter.divided.has_value()};
  if (values.defined()) {
    shard.parts = sharded ? checkpoint::parts_of_range(values, parameter.bucket->overlap(parameter).in_parameter,
                                                       parameter.sizes, parameter.strides)
                          : checkpoint::whole_shard(values).parts;
  }
  if (const auto& division = parameter.divided) {
    shard.shape[division->dim] = division->whole_size;
    for (checkpoint::Part& part : shard.parts) part.offset[division->dim] += division->start;
  }
  return shard;
}

LocalShard shard_of(const at::Tensor& tensor) {
  const Parameter* parameter = Parameter::of(tensor);
  if (parameter == nullptr) return checkpoint::whole_shard(tensor);
  const Bucket& bucket = *parameter->bucket;
  const at::Tensor weights = bucket.weights ? bucket.weights->only_shard() : at::Tensor();
  // Inside with_full_parameters a divided layer is whole again.
  const bool in_parts =
      weights.defined() || (parameter->divided && tensor.sizes() == c10::IntArrayRef(parameter->sizes));
  LocalShard shard = in_parts
                         ? shard_of_state(*parameter, weights.defined() ? bucket.piece(weights, *parameter) : tensor,
                                          tensor.scalar_type(), weights.defined())
                         : checkpoint::whole_shard(tensor);
  shard.kind = LocalShard::Kind::kParameter;
  shard.value_check = checkpoint::ValueCheck::kFinite;
  return shard;
}

}  // namespace heddle
