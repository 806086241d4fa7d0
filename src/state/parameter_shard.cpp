#include "state/parameter_shard.h"

#include "compat/tensor.h"
#include "parallel/bucket.h"

namespace heddle {

using checkpoint::LocalShard;

LocalShard shard_of_state(const Parameter& parameter, const at::Tensor& values, c10::ScalarType dtype, bool sharded) {
  LocalShard shard{.dtype = dtype,
                   .shape = {parameter.sizes.begin(), parameter.sizes.end()},
                   .parts = {},
                   .kind = LocalShard::Kind::kOptimizerState,
                   .sharded = sharded,
                   .divided = parameter.divided.has_value(),
                   .mesh = &parameter.bucket->listener().mesh()};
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
  const bool may_be_sharded = bucket.weights && !bucket.weights->has_new_data(*parameter);
  const at::Tensor weights = may_be_sharded ? bucket.weights->only_shard() : at::Tensor();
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

void note_assigned(const at::Tensor& tensor) {
  if (!tensor.is_inference()) bump_version(tensor);
  const Parameter* parameter = Parameter::of(tensor);
  WeightStore* weights = parameter != nullptr ? parameter->bucket->weights.get() : nullptr;
  // A rank that has not given the parameter new data still gathers this rank's shard of it.
  if (weights != nullptr && weights->has_new_data(*parameter) && tensor.sizes() == c10::IntArrayRef(parameter->sizes))
    weights->keep_own_part(*parameter);
}

}  // namespace heddle
