#include "checkpoint/folder.h"

#include <algorithm>
#include <limits>
#include <set>

#include "checkpoint/series.h"

namespace heddle::checkpoint {
namespace {

constexpr std::string_view kOwnPrefix = "heddle-";
constexpr std::string_view kStagingSuffix = ".heddle-partial";
constexpr std::size_t kIdDigits = 16;

/// A data file, or a manifest that was never committed.
bool is_own_file(const fs::path& path) {
  const std::string name = path.filename();
  return name.starts_with(kOwnPrefix) &&
         name.find_first_not_of("0123456789abcdef", kOwnPrefix.size()) == kOwnPrefix.size() + kIdDigits &&
         (name.ends_with(".safetensors") || name.ends_with(".json"));
}

std::vector<fs::path> children_of(const fs::path& folder) { return {fs::directory_iterator(folder), {}}; }

bool are_of_one_series(const fs::path& one, const fs::path& other) {
  return series_of(one.filename()) == series_of(other.filename());
}

std::string start_of_manifest(const fs::path& folder) {
  if (!fs::is_regular_file(folder / kManifestName)) return {};
  const File file = File::open(folder / kManifestName, File::Links::kFollow);
  return file.read(0, std::min<std::uint64_t>(file.size(), kManifestHeadBytes));
}

struct FoundCheckpoint {
  /// Empty if the manifest is damaged there, or cannot be opened.
  std::optional<SaveOrder> order;
  fs::path path;
};

/// Empty if `path` is known to be something else.
std::optional<FoundCheckpoint> checkpoint_at(const fs::path& path) {
  std::error_code unreachable;
  if (!fs::is_directory(path, unreachable) || path.string().ends_with(kStagingSuffix)) return std::nullopt;
  try {
    if (!holds_checkpoint(path)) return std::nullopt;
    return FoundCheckpoint{save_order_in(start_of_manifest(path)), path};
  } catch (const fs::filesystem_error&) {
    if (path.filename() == "lost+found") return std::nullopt;  // closed to all but root, at the top of many disks
  } catch (const CheckpointError&) {  // NOLINT(bugprone-empty-catch): whoever goes on to read it gets the error
  }
  return FoundCheckpoint{std::nullopt, path};
}

/// The first save of a series has nothing to match, and other runs may share the folder. So it takes a name that can
/// never match, or a pile of names that look alike and do not match each other either.
std::string why_nothing_matches(const fs::path& path, std::span<const fs::path> others, int count) {
  const std::string name = path.filename();
  const std::string remedy = R"( End the names in a count, as in "step-400" or "epoch=3-step=400".)";
  if (outline_of(name).find('0') == std::string::npos)
    return concat("keep_last has no effect on \"", name, "\", which has no number in it.", remedy);
  std::map<std::string, std::string> alike;  // a name of each series
  for (const fs::path& other : others) {
    if (outline_of(other.filename()) == outline_of(name)) alike.emplace(series_of(other.filename()), other.filename());
  }
  if (std::ssize(alike) < std::max(count, 2)) return {};
  return concat("keep_last matches no other checkpoint in ", path.parent_path().string(), ": \"", name, "\" and \"",
                alike.begin()->second, "\" differ in more than their last number and their epoch, so both stay.",
                remedy);
}

/// A damaged manifest cannot say which files are its own, so then all stay. Throws for a newer format.
void remove_leftovers(const fs::path& folder) {
  std::set<fs::path> named;
  try {
    if (fs::exists(folder / kManifestName)) {
      for (const DataFile& file : read_manifest(folder).files) named.insert(file.name);
    }
  } catch (const Damaged&) {
    return;
  }
  for (const fs::path& child : children_of(folder)) {
    std::error_code next_time;
    if (is_own_file(child) && !named.contains(child.filename())) fs::remove(child, next_time);
  }
}

/// The manifest goes first. Files of the user's stay, and their folder with them.
void remove_checkpoint(const fs::path& folder) {
  fs::remove(folder / kManifestName);
  remove_leftovers(folder);
  std::error_code not_empty;
  fs::remove(folder, not_empty);
}

void remove_abandoned_staging_folders(const fs::path& path) {
  const fs::path own = staging_folder_of(path);
  for (const fs::path& sibling : children_of(path.parent_path())) {
    if (!are_of_one_series(sibling, own) || !fs::is_directory(fs::symlink_status(sibling))) continue;
    File folder = File::open_folder(sibling);
    if (folder.try_lock()) remove_checkpoint(sibling);
  }
}

}  // namespace

fs::path resolved(const fs::path& path) {
  if (path.empty()) throw CheckpointError("The path is empty.");
  fs::path absolute = fs::absolute(path);
  while (absolute.has_relative_path() && (!absolute.has_filename() || absolute.filename() == "."))
    absolute = absolute.parent_path();
  return absolute;
}

std::string data_file_name(const std::string& save_id, int rank) {
  return concat(kOwnPrefix, save_id, "-rank", rank, ".safetensors");
}

fs::path staging_folder_of(const fs::path& path) {
  return path.parent_path() / concat('.', path.filename().string(), kStagingSuffix);
}

bool holds_checkpoint(const fs::path& folder) {
  const std::string start = start_of_manifest(folder);
  if (looks_like_manifest(start)) return true;
  return std::ranges::any_of(children_of(folder), is_own_file);
}

std::string read_manifest_text(const fs::path& folder) {
  if (!fs::exists(folder))
    throw CheckpointError(concat("There is no checkpoint at ", folder.string(), ": the path does not exist."));
  if (!fs::is_directory(folder)) {
    throw CheckpointError(
        concat(folder.string(), " is a file, and a checkpoint is a folder. For a file of weights, use load_weights."));
  }
  return File::open(folder / kManifestName, File::Links::kRefuse).read_all(kMostManifestBytes);
}

Manifest read_manifest(const fs::path& folder) {
  const std::string text = read_manifest_text(folder);
  return naming(folder / kManifestName, [&] { return parse_manifest(text); });
}

Destination::Destination(fs::path path) : path_(std::move(path)), folder_(path_) {
  const bool exists = fs::exists(fs::symlink_status(path_));
  if (exists && !(fs::is_directory(path_) && (fs::is_empty(path_) || holds_checkpoint(path_)))) {
    throw CheckpointError(
        concat(path_.string(),
               " holds something other than a checkpoint, which Heddle does not overwrite. Choose another path."));
  }
  if (!exists) {
    create_folders_durably(path_.parent_path());
    remove_abandoned_staging_folders(path_);
    folder_ = staging_folder_of(path_);
    create_folders_durably(folder_);
  }
  if (!lock_.emplace(File::open_folder(folder_)).try_lock()) {
    throw CheckpointError(concat("Another process is saving to ", path_.string(), "."));
  }
  remove_leftovers(folder_);
}

Destination::~Destination() {
  try {
    folder_ == path_ ? remove_leftovers(folder_) : remove_checkpoint(folder_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next save tries again
  }
}

void Destination::commit(const std::string& manifest, const std::string& save_id) {
  File file = File::create(folder_ / concat(kOwnPrefix, save_id, ".json"));
  file.append(manifest);
  file.flush_to_disk();
  lock_->flush_to_disk();  // the data files' names, before the manifest that needs them
  rename_durably(file.path(), folder_ / kManifestName);
  if (folder_ != path_) rename_durably(folder_, path_);
  folder_ = path_;
}

std::vector<fs::path> checkpoints_in(const fs::path& folder) {
  if (!fs::exists(folder)) return {};
  constexpr std::int64_t kLatest = std::numeric_limits<std::int64_t>::max();
  std::vector<std::pair<SaveOrder, fs::path>> found;
  for (const fs::path& child : children_of(folder)) {
    // One whose place is unknown comes first, so that what is wrong with it is reported.
    if (const auto one = checkpoint_at(child)) found.emplace_back(one->order.value_or(SaveOrder{kLatest, 0}), child);
  }
  if (const auto itself = checkpoint_at(folder)) found.emplace_back(itself->order.value_or(SaveOrder{}), folder);
  std::ranges::sort(found, std::greater());
  std::vector<fs::path> paths(found.size());
  std::ranges::transform(found, paths.begin(), [](const auto& entry) { return entry.second; });
  return paths;
}

std::int64_t last_sequence_around(const fs::path& path) {
  std::int64_t last = 0;
  const auto note = [&](const fs::path& other) {
    std::error_code closed;
    if (!fs::exists(other / kManifestName, closed)) return;  // without listing what may be a dataset's folder
    if (const auto one = checkpoint_at(other); one && one->order) last = std::max(last, one->order->sequence);
  };
  for (const fs::path& folder : {path.parent_path(), path}) {
    note(folder);
    std::error_code closed_or_absent;
    for (const fs::directory_entry& child : fs::directory_iterator(folder, closed_or_absent)) {
      if (child.is_directory(closed_or_absent)) note(child);
    }
  }
  return last;
}

std::string keep_newest_of_series(const fs::path& path, int count) {
  std::vector<fs::path> others = checkpoints_in(path.parent_path());
  std::erase_if(others, [&](const fs::path& other) { return other == path || other == path.parent_path(); });
  if (std::ranges::none_of(others, [&](const fs::path& other) { return are_of_one_series(other, path); }))
    return why_nothing_matches(path, others, count);
  int kept = 1;
  for (const fs::path& other : others) {
    if (!are_of_one_series(other, path) || fs::is_symlink(other)) continue;
    std::optional<File> lock;
    try {
      read_manifest(other);
      lock.emplace(File::open_folder(other));
    } catch (const CheckpointError&) {
      continue;  // it does not count as a kept checkpoint, and is not deleted either
    }
    if (kept++ < count || !lock->try_lock()) continue;
    const auto is_ours = [](const fs::path& file) { return is_own_file(file) || file.filename() == kManifestName; };
    // Renamed before it is deleted, so that a kill leaves no partial checkpoint. The next save deletes what is left.
    const fs::path doomed = std::ranges::all_of(children_of(other), is_ours) ? staging_folder_of(other) : other;
    fs::rename(other, doomed);
    remove_checkpoint(doomed);
  }
  return {};
}

}  // namespace heddle::checkpoint
