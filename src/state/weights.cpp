#include "state/weights.h"

#include <c10/core/InferenceMode.h>
#include <heddle/state.h>

#include <algorithm>

#include "checkpoint/all_ranks.h"
#include "checkpoint/background.h"
#include "checkpoint/folder.h"
#include "checkpoint/verify.h"
#include "checkpoint/weights_reader.h"
#include "checkpoint/weights_writer.h"
#include "checkpoint/whole_tensors.h"
#include "state/parameter_shard.h"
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

bool is_in_parts(const torch::nn::Module* model, const Mesh& mesh) {
  const bool may_be_sharded = mesh.scheduler->units().has_ever_had_units();
  return model != nullptr && std::ranges::any_of(model->parameters(), [&](const at::Tensor& tensor) {
           const Parameter* parameter = Parameter::of(tensor);
           return parameter != nullptr && (may_be_sharded || parameter->divided);
         });
}

void require_same_tensors(const std::map<std::string, LocalShard>& from, const std::map<std::string, LocalShard>& to) {
  std::vector<std::string> problems;
  for (const auto& [name, shard] : from) {
    const auto target = to.find(name);
    if (target == to.end()) {
      problems.push_back(concat("only the source has ", name));
    } else if (target->second.shape != shard.shape) {
      problems.push_back(
          concat(name, " is ", checkpoint::text_of(shard.shape), " and ", checkpoint::text_of(target->second.shape)));
    }
  }
  for (const auto& entry : to) {
    if (!from.contains(entry.first)) problems.push_back(concat("only the target has ", entry.first));
  }
  if (!problems.empty()) throw UsageError(concat("[copy_weights] The models differ: ", join(problems, "; "), "."));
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

void copy_model_weights(const Mesh& mesh, const torch::nn::Module* from, const torch::nn::Module* to, CallSite site) {
  // Between whole models the copy is local, and any thread may make it.
  const bool may_communicate = is_in_parts(from, mesh) || is_in_parts(to, mesh);
  const ThreadGate::Collective turn(may_communicate ? mesh.world->gate() : nullptr);
  const auto sources = shards_of(from);
  const auto targets = shards_of(to);
  require_same_tensors(sources, targets);
  const Call call{"copy_weights", site};
  // No rank changes its shards while another may still gather them.
  if (std::ranges::any_of(targets, [](const auto& entry) { return entry.second.sharded; })) mesh.shard->agree(call);
  std::vector<const LocalShard*> in_order;
  in_order.reserve(sources.size());
  for (const auto& [name, shard] : sources) in_order.push_back(&shard);
  checkpoint::WholeTensors wholes(mesh, std::move(in_order), call);
  for (const auto& [name, shard] : sources) {
    const at::Tensor whole = wholes.next();
    for (const checkpoint::Part& part : targets.at(name).parts) {
      const c10::InferenceMode writable(part.values.is_inference());
      part.values.copy_(checkpoint::box_in(whole, part));
    }
  }
  std::ranges::for_each(to->parameters(), note_assigned);
}

}  // namespace heddle
