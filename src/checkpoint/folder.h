#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/file.h"
#include "checkpoint/format/manifest.h"

namespace heddle::checkpoint {

/// Absolute, and without a trailing slash, so that it has a parent and a name.
fs::path resolved(const fs::path& path);

std::string data_file_name(const std::string& save_id, int rank);
/// Where the first save to `path` is written, so that `path` does not exist until it is whole.
fs::path staging_folder_of(const fs::path& path);

/// Whether the folder has Heddle's manifest or data files, damaged or not.
bool holds_checkpoint(const fs::path& folder);

std::string read_manifest_text(const fs::path& folder);
Manifest read_manifest(const fs::path& folder);

/// Rank 0's lock on the folder of one save. It removes the data files that the manifest does not name: those that
/// killed saves left, the old ones after a commit, and the new ones if the save ends without a commit.
class Destination {
 public:
  /// Throws if `path` holds anything but a checkpoint, or if another process is saving there.
  explicit Destination(fs::path path);
  ~Destination();
  Destination(const Destination&) = delete;
  Destination& operator=(const Destination&) = delete;

  /// `path` or its staging folder.
  [[nodiscard]] const fs::path& folder() const { return folder_; }
  void commit(const std::string& manifest, const std::string& save_id);

 private:
  fs::path path_;
  fs::path folder_;
  std::optional<File> lock_;
};

/// The checkpoints directly inside `folder`, and itself if it is one, the last saved first. Those that are too damaged
/// to tell, or cannot be opened, come before all.
std::vector<fs::path> checkpoints_in(const fs::path& folder);

/// The greatest `Manifest::sequence` of the checkpoints that may be compared with one at `path`.
std::int64_t last_sequence_around(const fs::path& path);

/// Keeps `path` and the `count - 1` newest of its series among the folders beside it. Returns a warning if the names
/// keep that from working, or else "".
[[nodiscard]] std::string keep_newest_of_series(const fs::path& path, int count);

}  // namespace heddle::checkpoint
