#include "step/setup_model.h"

#include <c10/util/ScopeExit.h>

#include "base/text.h"
#include "comm/messages.h"
#include "comm/rank_zero_copy.h"
#include "compat/generators.h"
#include "compat/tensor.h"
#include "cpu/allocator.h"
#include "device/memory.h"
#include "os/platform.h"
#include "parallel/buffers.h"
#include "parallel/grouping.h"
#include "parallel/model_check.h"
#include "parallel/sharding/spill.h"
#include "parallel/sparse_gradients.h"
#include "parallel/tensor/divide.h"
#include "precision/convert.h"

namespace heddle {
namespace {

using ModelPointer = std::shared_ptr<torch::nn::Module>;

std::optional<std::size_t> chosen_bucket_bytes(const detail::Runtime& job, const ModuleOptions& options) {
  if (options.bucket_bytes || !job.config.bucket_elements) return options.bucket_bytes;
  return *job.config.bucket_elements * c10::elementSize(job.policy.weights.value_or(at::kFloat));
}

/// Buckets decide where shards are cut, and a checkpoint of a program's own optimizer loads only into the same cuts.
/// So where state is sharded they have one size on every backend, and on a device's several travel together.
std::size_t default_bucket_bytes(const detail::Runtime& job) {
  const bool can_grow = !job.config.sharding.shards_optimizer() && !job.mesh.data->bulk_device().is_cpu();
  return can_grow ? kDeviceMessageBytes : kBucketBytes;
}

/// Keeping freed blocks for reuse saves page faults. But kept blocks of a weight's size fragment the heap, by up to
/// twice what a sharded model needs. So under sharding, large blocks are kept only once the model is known to be small.
void tune_heap(detail::Runtime& job, bool size_is_known) {
  if (!job.tunes_heap) return;
  constexpr std::size_t kSmallModelBytes = std::size_t{64} << 20;
  std::size_t bytes = 0;
  for (const at::Tensor& parameter : job.models.parameters()) bytes += parameter.nbytes();
  const bool can_afford = !job.config.sharding.shards_optimizer() || (size_is_known && bytes <= kSmallModelBytes);
  // malloc's settings could not be given back to a host.
  if (!job.is_thread) platform::keep_freed_memory(can_afford ? 32 << 20 : 1 << 20);
  set_host_caching(can_afford ? HostCaching::kAll : HostCaching::kSmallBlocks,
                   job.is_thread ? 1 : job.placement.local_size);
}

/// Every rank draws rank 0's random numbers, and other data ranks then go on with their own.
ModelPointer build_alike(const Mesh& mesh, Spill& spill, const std::function<ModelPointer()>& build, CallSite site) {
  Group& world = *mesh.world;
  world.agree({"setup of a model to build", site});
  at::Generator generator = default_generator();
  const at::Tensor own_state = generator.get_state();
  const at::Tensor shared_state = own_state.clone();
  world.broadcast(shared_state, 0);
  generator.set_state(shared_state);
  const auto resume = c10::make_scope_exit([&] {
    if (mesh.data->rank() != 0) generator.set_state(own_state);
  });
  ModelPointer model;
  spill.run([&] { model = build(); });
  return model;
}

/// Each tensor once, without those that an earlier model shares.
std::vector<Parameter> new_parameters(const torch::nn::Module& model) {
  std::vector<Parameter> parameters;
  TensorSet seen;
  for (const auto& item : model.named_parameters()) {
    if (Parameter::of(*item) == nullptr && seen.insert(identity_of(*item)).second) {
      parameters.push_back({.tensor = *item, .name = item.key()});
    }
  }
  return parameters;
}

void share_initial_values(const Mesh& mesh, Spill& spill, std::vector<at::Tensor> values,
                          std::span<const Parameter> parameters) {
  for (const Parameter& parameter : parameters) values.push_back(parameter.tensor);
  // What all ranks have read in parts exists only once.
  if (mesh.shard->size() == mesh.world->size())
    std::erase_if(values, [&](const at::Tensor& tensor) { return spill.is_as_loaded(tensor); });
  copy_in_bulk_from_rank_zero(*mesh.world, values, spill.budget_bytes(),
                              [&](const at::Tensor& tensor) { return spill.use(tensor); });
}

}  // namespace

void set_up_model(detail::Runtime& job, const std::function<ModelPointer()>& get_model, bool builds,
                  const ModuleOptions& options, CallSite site) try {
  const bool shards_parameters = job.config.sharding.shards_parameters();
  const std::optional<std::size_t> chosen_bytes = chosen_bucket_bytes(job, options);
  const std::size_t bucket_bytes = chosen_bytes.value_or(default_bucket_bytes(job));
  const bool shares_messages = !chosen_bytes && !job.mesh.data->bulk_device().is_cpu();
  tune_heap(job, /*size_is_known=*/false);
  Group alone;
  Spill spill(builds && shards_parameters ? *job.mesh.shard : alone,
              shares_messages ? kDeviceMessageBytes : bucket_bytes);

  const ModelPointer model = builds ? build_alike(job.mesh, spill, get_model, site) : get_model();
  if (!model) throw UsageError("[setup] The model is empty: its holder or pointer is null.");
  require_new_model(job.models, *model);
  const Call call{
      concat("setup of a model, with buckets of ", bucket_bytes, " bytes",
             shares_messages ? " that share messages" : "", options.sync_buffers ? "" : " and local buffers"),
      site};
  require_same_model(*job.mesh.world, *model, options.sync_buffers, call);
  if (job.is_thread) require_unshared_model(*job.mesh.world, *model, call);
  std::vector<Parameter> parameters = new_parameters(*model);
  expect_sparse_gradients(*model, parameters);
  share_initial_values(
      job.mesh, spill,
      options.sync_buffers ? model->buffers() : match_buffers(*job.mesh.world, {{0, model.get()}}).alike, parameters);

  spill.run([&] {
    const Divisions divisions = divide_layers(*model, job.mesh.tensor);
    for (Parameter& parameter : parameters) {
      const auto division = divisions.find(identity_of(parameter.tensor));
      if (division != divisions.end()) parameter.divided = division->second;
    }
    // Of sharded parameters, only the shards go to the device.
    convert_model(*model, job.device, job.policy.weights, /*moves_parameters=*/!shards_parameters);
  });
  // Vectors are small, and are used in fp32 under autocast, which should not cost a gather of the matrices in fp32.
  const Grouping grouping{.bucket_bytes = bucket_bytes,
                          .first_bucket_bytes = chosen_bytes.value_or(kBucketBytes),
                          .is_unit = options.units,
                          .pools_vectors = shards_parameters,
                          .pools_vectors_of_units = shards_parameters && job.policy.autocast};
  job.models.add({.module = model,
                  .buckets = group_into_buckets(std::move(parameters), *model, grouping),
                  .bucket_bytes = grouping.first_bucket_bytes,
                  .shares_messages = shares_messages,
                  .syncs_buffers = options.sync_buffers && !model->buffers().empty(),
                  .copy_range = std::bind_front(&Spill::copy_range, &spill)});
  spill.restore_all();
  tune_heap(job, /*size_is_known=*/true);
} catch (c10::Error& error) {
  explain_if_out_of_memory(error, job.device);
  throw;
}

}  // namespace heddle
