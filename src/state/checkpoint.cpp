#include "state/checkpoint.h"

#include <algorithm>
#include <map>
#include <set>

#include "checkpoint/all_ranks.h"
#include "checkpoint/background.h"
#include "checkpoint/folder.h"
#include "checkpoint/format/pack.h"
#include "checkpoint/verify.h"
#include "checkpoint/writer.h"
#include "state/job_state.h"
#include "state/restore.h"
#include "state/snapshot.h"

namespace heddle {
namespace {

using checkpoint::run_on_all_ranks;

void describe_job(detail::Archive& archive, const detail::Runtime& job) {
  archive.device = job.device;
  archive.layout = concat(job.mesh.shard->size(), " shards and ", job.mesh.tensor->size(), " tensor-parallel parts");
}

void print_warnings(const detail::Archive& archive, const Group& world) {
  if (world.rank() == 0) std::ranges::for_each(archive.warnings, notice);
}

std::string entry_of(const std::string& key) { return key.substr(0, key.find('/')); }

/// Gives rank 0 the total of each sum, and the others nothing. `sums` comes with the parts that rank 0 saved.
void total_partial_sums(std::map<std::string, double>& sums, const std::filesystem::path& path,
                        const checkpoint::Manifest& manifest, const Mesh& mesh) {
  const bool is_first = mesh.world->rank() == 0;
  std::set<std::string> entries;
  for (const auto& [key, sum] : sums) entries.insert(entry_of(key));
  for (int rank = 1; rank < manifest.world_size && is_first && !sums.empty(); ++rank) {
    checkpoint::Restore other(checkpoint::source_of(path, manifest, rank));
    other.read_packs(path, [&](const std::string& key) { return entries.contains(entry_of(key)); });
    for (auto& [key, sum] : sums) {
      if (double part = 0; detail::exchange_plain(other, key, part)) sum += part;
    }
  }
  // All the ranks of a tensor group add the same batches.
  for (auto& [key, sum] : sums) sum = is_first ? sum / manifest.tensor_parallel * mesh.tensor->size() : 0;
}

/// The program's keys that some rank had its own value for, other than a part of one of `sums`.
std::set<std::string> entries_that_differ(const checkpoint::Manifest& manifest,
                                          const std::map<std::string, double>& sums) {
  std::set<std::string> entries;
  const auto note = [&](const auto& keyed) {
    for (const auto& item : keyed) {
      const std::string& key = item.first;
      const bool is_pack = key.starts_with(checkpoint::kPackPrefix);
      if (!sums.contains(key)) entries.insert(is_pack ? key.substr(checkpoint::kPackPrefix.size()) : entry_of(key));
    }
  };
  for (const auto& own : manifest.by_rank) note(own.second.tensors), note(own.second.values);
  entries.erase("");
  return entries;
}

}  // namespace

void save_checkpoint(detail::Runtime& job, const std::filesystem::path& path, const State& state, SaveOptions options,
                     CallSite site) {
  if (options.keep_last.value_or(1) < 1) throw UsageError("[save] keep_last must be at least 1.");
  Group& world = *job.mesh.world;
  world.agree({concat("save of {", join(detail::names_in(state)), "} to ", path,
                      options.background ? " in the background" : "", options.trainable_only ? ", trainable only" : ""),
               site});
  checkpoint::finish_background_saves(world);

  job.verdict.settle();
  job.replicas.before_save(site);

  const Call call{"save", site};
  std::filesystem::path target;
  checkpoint::Snapshot snapshot;
  describe_job(snapshot, job);
  snapshot.trainable_only = options.trainable_only;
  run_on_all_ranks(world, call, [&] {
    job.journal.flush();
    target = checkpoint::resolved(path);
    detail::transfer_state(snapshot, "", state);
    snapshot.close_pack();
    transfer_job_state(snapshot, job, /*same_ranks=*/true);
  });
  print_warnings(snapshot, world);
  checkpoint::Share share = snapshot.share_out(job.mesh, call);
  bool& has_warned = job.has_warned_of_keep_last;
  if (!options.background) return checkpoint::write_checkpoint(world, target, share, options, has_warned, site);

  run_on_all_ranks(world, call, [&] { share.detach(); });
  job.background_saver.start(world, [target, share = std::move(share), options, &has_warned, site](Group& group) {
    checkpoint::write_checkpoint(group, target, share, options, has_warned, site);
  });
}

Mismatches load_checkpoint(detail::Runtime& job, const std::filesystem::path& path, const State& state,
                           LoadOptions options, CallSite site) {
  Group& world = *job.mesh.world;
  const std::vector<std::string> listed = detail::names_in(state);
  const std::set<std::string> names(listed.begin(), listed.end());
  world.agree({concat("load of {", join(listed), "} from ", path), site});
  checkpoint::finish_background_saves(world);

  const Call call{"load", site};
  const checkpoint::Manifest manifest = checkpoint::verified_manifest(world, path, call);
  const bool same_ranks = manifest.world_size == world.size() && manifest.tensor_parallel == job.mesh.tensor->size();
  checkpoint::Restore restore(checkpoint::source_of(path, manifest, same_ranks ? world.rank() : 0));
  describe_job(restore, job);
  restore.trainable_only = options.trainable_only;
  const auto walk = [&] {
    detail::transfer_state(restore, "", state);
    if (!options.partial) transfer_job_state(restore, job, same_ranks);
  };
  const auto is_wanted = [&](const std::string& key) {
    return options.partial ? names.contains(entry_of(key)) : !key.starts_with('/');
  };

  Mismatches mismatches;
  run_on_all_ranks(world, call, [&] {
    restore.read_packs(path, is_wanted);
    walk();
    mismatches = restore.mismatches(is_wanted);
    if (!same_ranks) total_partial_sums(restore.partial_sums, path, manifest, job.mesh);
    if (!options.strict) return;
    if (!restore.remedy.empty()) checkpoint::require_no_mismatches(mismatches, path, restore.remedy);
    checkpoint::require_no_mismatches(
        mismatches, path,
        "To load only the entries that the State names, pass {.partial = true}. To leave "
        "frozen parameters alone, {.trainable_only = true}. To load whatever fits, {.strict = false}.");
  });
  restore.mode = detail::Archive::Mode::kAssign;
  run_on_all_ranks(world, {"load, which had begun to change the state", site}, walk);

  for (const std::string& entry : entries_that_differ(manifest, restore.partial_sums)) {
    if (same_ranks || !names.contains(entry)) continue;
    const auto sum = restore.partial_sums.lower_bound(entry + '/');
    const bool has_mean = sum != restore.partial_sums.end() && entry_of(sum->first) == entry;
    restore.warnings.push_back(concat("\"", entry, "\" differed between the ", manifest.world_size,
                                      " ranks that saved it. Every rank now has rank 0's",
                                      has_mean ? ", except that each RunningMean has kept its value." : "."));
  }
  print_warnings(restore, world);
  return mismatches;
}

std::optional<std::filesystem::path> find_newest_checkpoint(Group& world, const std::filesystem::path& folder,
                                                            CallSite site) {
  world.agree({concat("newest_checkpoint in ", folder), site});
  checkpoint::finish_background_saves(world);
  return checkpoint::newest_intact(world, folder, site);
}

}  // namespace heddle
