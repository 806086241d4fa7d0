#include "logging/folder_logger.h"

#include <heddle/error.h>
#include <unistd.h>

#include <algorithm>

#include "base/text.h"
#include "logging/hyperparams_file.h"
#include "logging/log_file.h"
#include "os/environment.h"

namespace heddle {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kVersionPrefix = "version_";
constexpr std::string_view kRunFile = ".heddle-run";
constexpr std::string_view kLockFile = ".heddle-lock";
constexpr std::string_view kHyperparamsFile = "hparams.yaml";

/// Makes the first folder named `prefix` and a number from `number` on that no other job has made.
fs::path make_numbered_folder(const fs::path& parent, std::string_view prefix, int number) {
  for (;; ++number) {
    fs::path folder = parent / concat(prefix, number);
    if (!fs::exists(folder) && fs::create_directory(folder)) return folder;
  }
}

/// Another user's folder may be closed, and nothing that another run has left may keep this one from logging.
bool is_folder_of(const fs::path& folder, const std::string& run_id) {
  std::error_code no_such_file;
  return fs::file_size(folder / kRunFile, no_such_file) == run_id.size() &&
         access((folder / kRunFile).c_str(), R_OK) == 0 && read_log_file(folder / kRunFile) == run_id;
}

/// The folder may hold checkpoints too, which stay where they are.
void set_earlier_log_aside(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const fs::path& file : fs::directory_iterator(folder)) {
    const std::string name = file.filename();
    if (name == kCsvFile || name == kHyperparamsFile || name.starts_with(kEventFilePrefix)) files.push_back(file);
  }
  if (files.empty()) return;
  const fs::path aside = make_numbered_folder(folder, "earlier_", 0);
  for (const fs::path& file : files) fs::rename(file, aside / file.filename());
  notice(concat(folder.string(), " held another run's log, which is now in ", aside.string(), "."));
}

}  // namespace

FolderLogger::FolderLogger(const fs::path& root, const LoggerOptions& options)
    : parent_(fs::absolute((root.empty() ? "." : root) / options.name).lexically_normal()), version_(options.version) {}

void FolderLogger::create_root() const {
  std::error_code error;
  fs::create_directories(parent_, error);
  if (!error && access(parent_.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  if (error) throw Error(concat("[log] Cannot write to ", parent_.string(), ": ", error.message(), "."));
}

fs::path FolderLogger::claim_folder(const std::string& run_id) {
  const auto claim = [&](const fs::path& folder) { return (lock_ = lock_log_file(folder / kLockFile)) != nullptr; };
  if (!version_.empty()) {
    fs::path folder = parent_ / version_;
    fs::create_directories(folder);
    if (claim(folder)) return folder;
    throw Error(concat("[log] Another job is writing to ", folder.string(), ". Give this one another .version."));
  }
  std::map<int, fs::path> numbered;
  for (const fs::path& folder : fs::directory_iterator(parent_)) {
    const std::string name = folder.filename();
    if (name.starts_with(kVersionPrefix))
      numbered.emplace(parse_integer(name.substr(kVersionPrefix.size(), 9)).value_or(-1), folder);
  }
  for (const auto& [number, folder] : numbered) {
    if (is_folder_of(folder, run_id) && claim(folder)) return folder;
  }
  fs::path folder = make_numbered_folder(parent_, kVersionPrefix, numbered.empty() ? 0 : numbered.rbegin()->first + 1);
  claim(folder);
  return folder;
}

void FolderLogger::open(const std::string& run_id) try {
  if (!folder_.empty()) return;
  create_root();
  const fs::path found = claim_folder(run_id);
  if (read_log_file(found / kRunFile) != run_id) {
    set_earlier_log_aside(found);
    replace_log_file(found / kRunFile, run_id);
  }
  folder_ = found;
  take_up();
} catch (const fs::filesystem_error& error) {
  folder_.clear();
  throw Error(concat("[log] Cannot write to ", error.path1().string(), ": ", error.code().message(), "."));
} catch (...) {
  folder_.clear();
  throw;
}

const fs::path& FolderLogger::folder() const {
  if (folder_.empty())
    throw UsageError("[log] This logger has no folder yet. A logger that wraps it must pass `open` on.");
  return folder_;
}

void FolderLogger::log_hyperparams(const std::map<std::string, Hyperparam>& values) { add_hyperparams(values); }

std::map<std::string, Hyperparam> FolderLogger::add_hyperparams(const std::map<std::string, Hyperparam>& values) {
  constexpr std::ptrdiff_t kMostLines = 100'000;
  const std::string yaml = read_log_file(folder() / kHyperparamsFile);
  if (std::ranges::count(yaml, '\n') > kMostLines)
    refuse_log_file(folder() / kHyperparamsFile, concat("it has more than ", kMostLines, " lines"));
  StoredHyperparams stored = hyperparams_in(yaml);
  for (const auto& [name, setting] : values) stored.values.insert_or_assign(name, setting);
  if (!stored.other_lines.empty()) append_to_log_file(folder() / "replaced.yaml", stored.other_lines);
  replace_log_file(folder() / kHyperparamsFile, yaml_of(stored.values));
  return stored.values;
}

}  // namespace heddle
