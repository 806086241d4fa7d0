#include "parallel/full_parameters.h"

#include <c10/util/ScopeExit.h>
#include <heddle/error.h>

#include <algorithm>
#include <iterator>
#include <optional>

#include "base/describe.h"
#include "base/text.h"
#include "comm/rank_zero_copy.h"
#include "comm/shared_outcome.h"
#include "comm/value_collectives.h"
#include "parallel/buffers.h"
#include "parallel/tensor/divide.h"

namespace heddle {
namespace {

std::string form_of(const at::Tensor& tensor) { return concat(describe(tensor), " on ", tensor.device()); }

}  // namespace

void with_full_parameters(DataParallel& models, const torch::nn::Module& model, const std::function<void()>& work,
                          CallSite site) {
  if (!models.contains(model)) throw UsageError("[with_full_parameters] Another Fabric set this model up.");
  const Call call{"with_full_parameters", site};
  const Mesh& mesh = models.mesh();
  const auto buckets = models.buckets_of(model);
  std::optional<ThreadGate::Collective> turn(std::in_place, mesh.world->gate());
  mesh.world->agree(call);

  std::vector<WeightStore*> opened;
  bool ranks_agree = false;
  const auto close = c10::make_scope_exit([&] {
    for (WeightStore* weights : opened) weights->close(ranks_agree);
  });
  for (const auto& bucket : buckets) {
    if (!bucket->weights) continue;
    bucket->weights->open();
    opened.push_back(bucket->weights.get());
  }

  const JoinedLayers joined(model);
  std::vector<at::Tensor> tensors = model.parameters();
  std::vector<std::string> before(tensors.size());
  std::ranges::transform(tensors, before.begin(), form_of);
  const auto failure = share_outcome(*mesh.world, {"the end of with_full_parameters", site}, [&] {
    turn.reset();  // `work` may evaluate on several threads
    work();
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (form_of(tensors[i]) == before[i]) continue;
      throw UsageError(concat("[with_full_parameters] Parameter ", i, " was ", before[i], " and is now ",
                              form_of(tensors[i]), ". Only its values may change."));
    }
  });
  turn.emplace(mesh.world->gate());
  if (failure && models.sharding().shards_parameters()) std::rethrow_exception(failure);  // the shards are untouched

  // Also after an exception, which may have left some ranks' values changed.
  mesh.world->agree({"with_full_parameters, sharing " + total_size_of(tensors), site});
  std::ranges::copy(match_buffers(*mesh.world, {{0, &model}}).alike, std::back_inserter(tensors));
  copy_from_rank_zero(*mesh.world, tensors);
  joined.keep_changes();
  ranks_agree = true;
  if (failure) std::rethrow_exception(failure);
}

}  // namespace heddle
