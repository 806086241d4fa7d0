#include "checkpoint/folder.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <set>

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

/// The name with its last number as a '0'. Earlier ones may tell runs apart, as in "fold2-step100".
std::string series_of(const fs::path& path) {
  constexpr const char* kDigits = "0123456789";
  std::string name = path.filename();
  const std::size_t last = name.find_last_of(kDigits);
  if (last == std::string::npos) return name;
  const std::size_t first = name.find_last_not_of(kDigits, last) + 1;
  return name.replace(first, last + 1 - first, "0");
}

std::string start_of_manifest(const fs::path& folder) {
  if (!fs::is_regular_file(folder / kManifestName)) return {};
  const File file = File::open(folder / kManifestName, File::Links::kFollow);
  return file.read(0, std::min<std::uint64_t>(file.size(), 200));
}

bool holds_checkpoint(const fs::path& folder) {
  const std::string start = start_of_manifest(folder);
  if (looks_like_manifest(start)) return true;
  return std::ranges::any_of(children_of(folder), is_own_file);
}

/// Empty if the manifest is damaged there.
std::optional<std::int64_t> time_in_manifest(const fs::path& folder) {
  constexpr std::string_view kKey = "\"saved_at\":";
  const std::string start = start_of_manifest(folder);
  const std::size_t at = start.find(kKey);
  std::int64_t time = 0;
  if (at == std::string::npos) return std::nullopt;
  const bool read = std::from_chars(&start[at + kKey.size()], start.data() + start.size(), time).ec == std::errc();
  return read ? std::optional(time) : std::nullopt;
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
    if (series_of(sibling) != series_of(own) || !fs::is_directory(fs::symlink_status(sibling))) continue;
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
  std::vector<std::pair<std::int64_t, fs::path>> found;
  if (!fs::exists(folder)) return {};
  if (holds_checkpoint(folder)) found.emplace_back(time_in_manifest(folder).value_or(0), folder);
  for (const fs::path& child : children_of(folder)) {
    std::error_code closed;  // a folder such as lost+found may be unreadable
    const bool readable = fs::directory_iterator(child, closed) != fs::directory_iterator();
    if (!readable || child.string().ends_with(kStagingSuffix) || !holds_checkpoint(child)) continue;
    // A checkpoint whose time cannot be read comes first, so that its damage is reported.
    found.emplace_back(time_in_manifest(child).value_or(std::numeric_limits<std::int64_t>::max()), child);
  }
  std::ranges::sort(found, std::greater());
  std::vector<fs::path> paths(found.size());
  std::ranges::transform(found, paths.begin(), [](const auto& entry) { return entry.second; });
  return paths;
}

void keep_newest_of_series(const fs::path& path, int count) {
  int kept = 1;
  for (const fs::path& other : checkpoints_in(path.parent_path())) {
    if (other == path || other == path.parent_path() || series_of(other) != series_of(path) || fs::is_symlink(other))
      continue;
    try {
      read_manifest(other);
    } catch (const CheckpointError&) {
      continue;  // it does not count as a kept checkpoint, and is not deleted either
    }
    if (kept++ < count) continue;
    File lock = File::open_folder(other);
    if (!lock.try_lock()) continue;
    const auto is_ours = [](const fs::path& file) { return is_own_file(file) || file.filename() == kManifestName; };
    // Renamed before it is deleted, so that a kill leaves no partial checkpoint. The next save deletes what is left.
    const fs::path doomed = std::ranges::all_of(children_of(other), is_ours) ? staging_folder_of(other) : other;
    fs::rename(other, doomed);
    remove_checkpoint(doomed);
  }
}

}  // namespace heddle::checkpoint
