#include "checkpoint/verify.h"

#include <algorithm>

#include "base/json.h"
#include "checkpoint/all_ranks.h"
#include "checkpoint/folder.h"
#include "checkpoint/format/checksum.h"
#include "compat/parallel.h"

namespace heddle::checkpoint {
namespace {

constexpr std::size_t kHashedBytes = std::size_t{256} << 10;  // hashed while it is in the core's cache

void verify_block(const File& file, const DataFile& record, std::uint64_t block, std::string& buffer) {
  const std::uint64_t end = std::min(record.bytes, (block + 1) * kBlockBytes);
  Checksum checksum;
  for (std::uint64_t position = block * kBlockBytes; position < end; position += buffer.size()) {
    const std::size_t bytes = std::min<std::uint64_t>(buffer.size(), end - position);
    file.read(position, buffer.data(), bytes);
    checksum.add({buffer.data(), bytes});
  }
  if (checksum.take() != record.checksums[block]) {
    malformed(file.path().string(), " is damaged: bytes ", block * kBlockBytes, " to ", end,
              " do not match their checksum.");
  }
}

/// The blocks of all files are dealt out in turn, so that a rank opens few files when there are many.
void verify_share(const fs::path& folder, const Manifest& manifest, std::size_t rank, std::size_t ranks) {
  std::size_t blocks = 0;
  for (const DataFile& file : manifest.files) {
    const std::size_t index = (rank + ranks - (blocks % ranks)) % ranks;
    if (index < file.checksums.size()) verify_file(folder, file, index, ranks);
    blocks += file.checksums.size();
  }
}

/// Says on every rank what is damaged or may not be opened, or returns "" if the checkpoint is intact. Other failures,
/// such as a lack of descriptors, throw: they are no reason to go back to older work.
std::string find_damage(Group& group, const fs::path& folder, const Call& call, Manifest& manifest) {
  std::string damage;
  const auto noting_damage = [&](const std::function<void()>& work) {
    try {
      work();
    } catch (const Damaged& error) {
      damage = error.what();
    } catch (const Inaccessible& error) {
      damage = error.what();
    }
  };
  const std::string text = ask_rank_zero(group, call, [&] {
    std::string read;
    noting_damage([&] { read = read_manifest_text(folder); });
    return read;
  });
  run_on_all_ranks(group, call, [&] {
    if (!damage.empty()) return;
    noting_damage([&] {
      manifest = naming(folder / kManifestName, [&] { return parse_manifest(text); });
      if (!fs::exists(folder / kManifestName)) {
        throw CheckpointError(concat("The ranks do not share the folder ", folder.string(), ": rank ", group.rank(),
                                     " does not see it."));
      }
      verify_share(folder, manifest, group.rank(), group.size());
    });
  });
  for (std::string& found : group.all_gather(damage)) {
    if (!found.empty()) return std::move(found);
  }
  return {};
}

}  // namespace

void verify_file(const fs::path& folder, const DataFile& file, std::size_t index, std::size_t count) {
  const File opened = File::open(folder / file.name, File::Links::kRefuse);
  if (opened.size() != file.bytes) {
    malformed(opened.path().string(), " is damaged: it has ", opened.size(), " bytes, and was saved with ", file.bytes,
              ".");
  }
  const auto blocks = static_cast<std::int64_t>((file.checksums.size() + count - 1 - index) / count);
  in_parallel(blocks, /*grain=*/1, [&](std::int64_t from, std::int64_t to) {
    std::string buffer(std::min<std::uint64_t>(kHashedBytes, file.bytes), '\0');
    for (std::int64_t turn = from; turn < to; ++turn) verify_block(opened, file, index + (turn * count), buffer);
  });
}

Manifest verified_manifest(Group& group, const fs::path& folder, const Call& call) {
  Manifest manifest;
  const std::string damage = find_damage(group, folder, call, manifest);
  if (!damage.empty()) throw CheckpointError(concat("[", call.what, "] ", damage));
  return manifest;
}

std::optional<fs::path> newest_intact(Group& group, const fs::path& folder, CallSite site) {
  const Call call{"newest_checkpoint", site};
  const std::string listing = ask_rank_zero(group, call, [&] {
    std::vector<std::string> names;
    for (const fs::path& path : checkpoints_in(folder)) names.push_back(path == folder ? "" : path.filename().string());
    return encode_json(names);
  });
  const auto names = decode_json<std::vector<std::string>>(listing).value();
  for (const std::string& name : names) {
    Manifest manifest;
    fs::path path = name.empty() ? folder : folder / name;
    const std::string damage = find_damage(group, path, call, manifest);
    if (damage.empty()) return path;
    if (group.rank() == 0) notice(concat("Passing over the folder ", path.string(), ". ", damage));
  }
  return std::nullopt;
}

Source source_of(const fs::path& folder, const Manifest& manifest, int rank) {
  std::vector<fs::path> paths;
  paths.reserve(manifest.files.size());
  for (const DataFile& file : manifest.files) paths.push_back(folder / file.name);
  return {contents_for(manifest, rank), std::move(paths), File::Links::kRefuse};
}

}  // namespace heddle::checkpoint
