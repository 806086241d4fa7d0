#include "state/weights.h"

#include <heddle/state.h>

#include <algorithm>

#include "checkpoint/all_ranks.h"
#include "checkpoint/background.h"
#include "checkpoint/folder.h"
#include "checkpoint/verify.h"
#include "checkpoint/weights_reader.h"
#include "checkpoint/weights_writer.h"
#include "state/rank_zero_file.h"
#include "state/restore.h"
#include "state/snapshot.h"

namespace heddle {
namespace {

using checkpoint::LocalShard;
using checkpoint::run_on_all_ranks;

std::map<std::string, LocalShard> renamed(std::map<std::string, LocalShard> shards, const SaveWeightsOptions& options) {
  if (!options.rename) return shards;
  std::map<std::string, LocalShard> in_file;
  for (auto& [name, shard] : shards) {
    const std::string new_name = options.rename(name);
    if (!new_name.empty() && !in_file.emplace(new_name, std::move(shard)).second)
      throw UsageError(
          concat("[save_weights] rename calls \"", name, "\" and another tensor both \"", new_name, "\"."));
  }
  return in_file;
}

/// A tied weight comes under each of its names, as in Python's state dicts.
std::map<std::string, LocalShard> shards_of(const torch::nn::Module* model, bool trainable_only) {
  checkpoint::Snapshot snapshot;
  snapshot.trainable_only = trainable_only;
  detail::transfer_model(snapshot, "", model);
  std::map<std::string, LocalShard> shards(snapshot.tensors().begin(), snapshot.tensors().end());
  for (const auto& [name, first_name] : snapshot.aliases()) shards.emplace(name, shards.at(first_name));
  return shards;
}

}  // namespace

void save_model_weights(detail::Runtime& job, const std::filesystem::path& path, const torch::nn::Module* model,
                        const SaveWeightsOptions& options, CallSite site) {
  const Call call{"save_weights", site};
  const auto shards = renamed(shards_of(model, options.trainable_only), options);
  if (shards.empty() && (options.trainable_only || options.rename))
    throw UsageError(
        concat("[save_weights] trainable_only and rename leave no tensor to write to ", path.string(), "."));
  job.mesh.world->agree({concat("save_weights of ", shards.size(), " tensors to ", path), site});
  std::vector<checkpoint::TensorHeading> headings;
  headings.reserve(shards.size());
  for (const auto& [name, shard] : shards) headings.push_back({name, checkpoint::dtype_of(shard.dtype), shard.shape});
  checkpoint::sort_for_writing(headings);

  std::vector<NamedShard> in_order;
  in_order.reserve(headings.size());
  for (const checkpoint::TensorHeading& heading : headings)
    in_order.emplace_back(heading.name, shards.at(heading.name));
  write_on_rank_zero(job, path, in_order, call, [&](const checkpoint::TensorValues& values) {
    checkpoint::write_weights(checkpoint::resolved(path), headings, values);
  });
}

Mismatches load_model_weights(Group& world, const std::filesystem::path& path, const torch::nn::Module* model,
                              const WeightsOptions& options, CallSite site) {
  const Call call{"load_weights", site};
  world.agree(call);
  checkpoint::finish_background_saves(world);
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
    restore.emplace(std::move(weights.source)).trainable_only = options.trainable_only;
    detail::transfer_model(*restore, "", model);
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
