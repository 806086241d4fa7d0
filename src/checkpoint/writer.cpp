#include "checkpoint/writer.h"

#include <chrono>
#include <thread>
#include <utility>

#include "base/json.h"
#include "base/unique_digits.h"
#include "checkpoint/all_ranks.h"
#include "checkpoint/data_file.h"
#include "checkpoint/folder.h"

namespace heddle::checkpoint {
namespace {

using namespace std::chrono_literals;

[[noreturn]] void throw_not_shared(const fs::path& path, const std::string& evidence) {
  throw CheckpointError(concat("The ranks do not share the folder ", path.string(), ": ", evidence,
                               ". Save to a filesystem that every host has."));
}

/// A network filesystem may remember for a while that the folder did not exist.
void await_folder(const fs::path& folder, const fs::path& path, int rank) {
  const auto deadline = std::chrono::steady_clock::now() + 3s;
  while (!fs::is_directory(folder)) {
    if (std::chrono::steady_clock::now() > deadline) throw_not_shared(path, concat("rank ", rank, " does not see it"));
    std::error_code missing;
    const fs::directory_iterator refreshes_the_parent(folder.parent_path(), missing);
    std::this_thread::sleep_for(50ms);
  }
}

Manifest merge_shares(std::span<const std::string> shares, const fs::path& folder, const fs::path& path) {
  Manifest manifest = parse_partial_manifest(shares.front());
  for (const std::string& share : shares.subspan(1)) merge_into(manifest, parse_partial_manifest(share));
  for (const DataFile& file : manifest.files) {
    std::error_code missing;
    if (fs::file_size(folder / file.name, missing) != file.bytes)
      throw_not_shared(path, "rank 0 does not see " + file.name);
  }
  manifest.saved_at = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  // No less than the time, so that checkpoints which are moved together from several folders are in order too.
  manifest.sequence = std::max(last_sequence_around(path) + 1, manifest.saved_at);
  return manifest;
}

/// The manifest's text. Throws if a load would refuse it, so that such a checkpoint is never committed.
std::string readable_text(const Manifest& manifest) {
  std::string text = manifest_text(manifest);
  if (text.size() > kMostManifestBytes) {
    throw CheckpointError(concat("The manifest would have ", text.size(), " bytes, and the limit is ",
                                 kMostManifestBytes, ". Keep large data in few tensors."));
  }
  try {
    require_whole(manifest);
  } catch (const Damaged& error) {
    throw CheckpointError(concat("The ranks' states do not add up: ", error.what(), "."));
  }
  return text;
}

}  // namespace

void write_checkpoint(Group& group, const fs::path& path, const Share& share, const SaveOptions& options,
                      bool& has_warned, CallSite site) {
  const Call call{"save", site};
  std::optional<Destination> destination;
  const std::string answer = ask_rank_zero(group, call, [&] {
    const bool is_staged = destination.emplace(path).folder() != path;
    return encode_json(std::vector<std::string>{unique_digits(), is_staged ? "staged" : "in place"});
  });
  const auto plan = decode_json<std::vector<std::string>>(answer).value();
  const std::string& save_id = plan.at(0);
  const fs::path folder = plan.at(1) == "staged" ? staging_folder_of(path) : path;

  const fs::path own_file = folder / data_file_name(save_id, group.rank());
  std::string manifest;
  try {
    std::string own_share;
    run_on_all_ranks(group, call, [&] {
      await_folder(folder, path, group.rank());
      own_share = manifest_text(write_data_file(own_file, share, options.allow_non_finite));
    });
    const std::vector<std::string> shares = group.all_gather(own_share);
    run_on_all_ranks(group, call, [&] {
      if (destination) manifest = readable_text(merge_shares(shares, folder, path));
    });
  } catch (const CheckpointError&) {  // all ranks have one; after any other error, rank 0 may still commit
    std::error_code never_made;
    fs::remove(own_file, never_made);
    throw;
  }

  run_on_all_ranks(group, call, [&] {
    if (!destination) return;
    destination->commit(manifest, save_id);
    destination.reset();
    const std::string warning = options.keep_last ? keep_newest_of_series(path, *options.keep_last) : "";
    if (!warning.empty() && !std::exchange(has_warned, true)) notice(warning);
  });
}

}  // namespace heddle::checkpoint
