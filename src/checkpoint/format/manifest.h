#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/contents.h"

/// docs/checkpoint-format.md specifies all of this. What a release wrote, every later one must read.
namespace heddle::checkpoint {

/// The newest that can be read.
inline constexpr int kFormatVersion = 2;
inline constexpr const char* kManifestName = "manifest.json";
/// A manifest of any version says within this many bytes what it is and when it was saved.
inline constexpr std::size_t kManifestHeadBytes = 200;
inline constexpr std::uint64_t kBlockBytes = std::uint64_t{8} << 20;

struct DataFile {
  std::string name;
  std::uint64_t bytes = 0;
  /// One for each `kBlockBytes`.
  std::vector<std::uint64_t> checksums = {};
};

struct Manifest {
  /// Nanoseconds since 1970.
  std::int64_t saved_at = 0;
  /// Greater than that of every checkpoint that lay beside it, whatever the clock did. 0 if the manifest has none.
  std::int64_t sequence = 0;
  int world_size = 1;
  int tensor_parallel = 1;
  std::vector<DataFile> files = {};
  std::set<std::string> models = {};
  Contents common = {};
  /// What each rank had that differed from rank 0's.
  std::map<int, Contents> by_rank = {};
};

/// Whether the text was meant as a manifest of any version, damaged or not.
bool looks_like_manifest(std::string_view text);

/// Of two checkpoints, the one that was saved later has the greater.
struct SaveOrder {
  std::int64_t sequence;
  std::int64_t saved_at;

  auto operator<=>(const SaveOrder&) const = default;
};

/// From a manifest's first `kManifestHeadBytes`. Empty if it is damaged there.
std::optional<SaveOrder> save_order_in(std::string_view head);

/// The oldest format that can hold it, so that older releases read as much as they can.
int format_version_of(const Manifest& manifest);

std::string manifest_text(const Manifest& manifest);
/// Checks the version, the checksum, and that every tensor is whole and within its files.
Manifest parse_manifest(std::string_view text);
/// For one rank's share of a checkpoint, whose tensors need not be whole. Checks no checksum.
Manifest parse_partial_manifest(std::string_view text);
void require_whole(const Manifest& manifest);

/// Adds another rank's share.
void merge_into(Manifest& manifest, Manifest share);

/// The common contents under a rank's own, with aliases as tensors.
Contents contents_for(const Manifest& manifest, int rank);

}  // namespace heddle::checkpoint
