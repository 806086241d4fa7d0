#include "state/weights.h"

#include <heddle/state.h>

#include <algorithm>

#include "checkpoint/all_ranks.h"
#include "checkpoint/background.h"
#include "checkpoint/folder.h"
#include "checkpoint/verify.h"
#include "checkpoint/weights_reader.h"
#include "checkpoint/weights_writer.h"
#include "checkpoint/whole_tensors.h"
#include "state/restore.h"
#include "state/snapshot.h"

namespace heddle {
namespace {

using checkpoint::LocalShard;
using checkpoint::run_on_all_ranks;

/// A tied weight comes under each of its names, as in Python's state dicts.
std::map<std::string, LocalShard> shards_of(const torch::nn::Module* model) {
  checkpoint::Snapshot snapshot;
  detail::transfer_model(snapshot, "", model);
  std::map<std::string, LocalShard> shards(snapshot.tensors().begin(), snapshot.tensors().end());
  for (const auto& [name, first_name] : snapshot.aliases()) shards.emplace(name, shards.at(first_name));
  return shards;
}

}  // namespace

void save_model_weights(detail::Runtime& job, const std::filesystem::path& path, const torch::nn::Module* model,
                        CallSite site) {
  const Mesh& mesh = job.mesh;
  const Call call{"save_weights", site};
  const auto shards = shards_of(model);
  mesh.world->agree({concat("save_weights of ", shards.size(), " tensors to ", path), site});
  job.verdict.settle();
  job.replicas.before_save(site);
  std::vector<checkpoint::TensorHeading> headings;
  headings.reserve(shards.size());
  for (const auto& [name, shard] : shards) headings.push_back({name, checkpoint::dtype_of(shard.dtype), shard.shape});
  checkpoint::sort_for_writing(headings);

  std::vector<const LocalShard*> in_order;
  in_order.reserve(headings.size());
  for (const checkpoint::TensorHeading& heading : headings) in_order.push_back(&shards.at(heading.name));
  checkpoint::WholeTensors wholes(mesh, std::move(in_order), call);
  std::exception_ptr failure;
  try {
    const auto checked_values = [&, replaces =
                                        mesh.world->rank() == 0 && std::filesystem::exists(path)](std::size_t index) {
      at::Tensor values = checkpoint::packed(wholes.next());
      const std::string& name = headings[index].name;
      if (replaces && !passes_check(checkpoint::bytes_of(values), values.scalar_type(), shards.at(name).value_check)) {
        throw CheckpointError(
            concat("\"", name, "\" holds an infinity or a NaN, so ", path.string(), " was not replaced."));
      }
      return values;
    };
    if (mesh.world->rank() == 0) checkpoint::write_weights(checkpoint::resolved(path), headings, checked_values);
  } catch (const CommunicationError&) {
    throw;
  } catch (...) {
    failure = std::current_exception();
  }
  while (wholes.has_more()) wholes.next();  // the other ranks, and a rank 0 that failed
  run_on_all_ranks(*mesh.world, call, [&] {
    if (failure) std::rethrow_exception(failure);
  });
}

Mismatches load_model_weights(Group& world, const std::filesystem::path& path, const torch::nn::Module* model,
                              const WeightsOptions& options, CallSite site) {
  const Call call{"load_weights", site};
  world.agree(call);
  checkpoint::finish_background_saves();
  std::optional<checkpoint::Manifest> manifest;
  if (!checkpoint::ask_rank_zero(world, call, [&] { return checkpoint::is_checkpoint(path) ? "yes" : ""; }).empty()) {
    manifest = checkpoint::verified_manifest(world, path, call);
  }

  std::optional<checkpoint::Restore> restore;
  Mismatches mismatches;
  run_on_all_ranks(world, call, [&] {
    checkpoint::OpenedWeights weights =
        manifest ? open_weights_in(path, *manifest, options.entry) : checkpoint::open_weights_file(path, options.entry);
    if (world.rank() == 0 && !weights.choice.empty()) {
      notice(concat("[load_weights] In ", path.string(), ", ", weights.choice, ". To choose, set .entry."));
    }
    checkpoint::rename_and_transpose(weights.source.contents.tensors, options);
    detail::transfer_model(restore.emplace(std::move(weights.source)), "", model);
    mismatches = restore->mismatches([](const std::string&) { return true; });
    if (!options.strict) return;
    checkpoint::require_no_mismatches(mismatches, path,
                                      "To match the names, pass .rename. To load whatever fits, {.strict = false}.");
  });
  restore->mode = detail::Archive::Mode::kAssign;
  run_on_all_ranks(world, {"load_weights, which had begun to change the model", site},
                   [&] { detail::transfer_model(*restore, "", model); });
  return mismatches;
}

}  // namespace heddle
