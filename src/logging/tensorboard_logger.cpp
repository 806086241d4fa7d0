#include <heddle/logger.h>

#include <algorithm>
#include <ctime>
#include <functional>
#include <limits>
#include <set>

#include "base/text.h"
#include "logging/event_file.h"
#include "logging/folder_logger.h"
#include "logging/log_file.h"
#include "os/socket.h"

namespace heddle {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kOwnSuffix = ".heddle";

/// Each process of a run writes a file of its own, which a TensorBoard that is watching then turns to.
class TensorBoardLogger final : public FolderLogger {
 public:
  using FolderLogger::FolderLogger;

  void log_metrics(const std::map<std::string, double>& metrics, std::int64_t step) override {
    for (const auto& [name, value] : metrics) {
      unwritten_ += events::scalar_record(name, value, step);
      note(name, step);
    }
  }

  void log_hyperparams(const std::map<std::string, Hyperparam>& values) override {
    const auto all = add_hyperparams(values);
    const std::string tag(events::kHyperparamsTag);
    discard({tag}, 0);  // TensorBoard shows only the first
    unwritten_ += events::hyperparams_record(all);
    note(tag, 0);
  }

  /// TensorBoard's own way to purge takes one step for all tags, and some may count epochs.
  void discard(const std::vector<std::string>& names, std::int64_t step) override {
    const auto has_later = [&](const std::string& name) {
      return last_steps_.contains(name) && last_steps_[name] >= step;
    };
    if (std::ranges::none_of(names, has_later)) return;
    flush();
    for (const fs::path& file : own_files()) {
      const std::string bytes = read_log_file(file);
      std::string kept;
      std::string replaced;
      for (const events::Record& record : events::records_in(bytes)) {
        if (record.step < step || std::ranges::count(names, record.tag) == 0) {
          kept += record.bytes;
        } else if (record.tag != events::kHyperparamsTag) {
          replaced += record.bytes;
        }
      }
      if (!replaced.empty()) append_to_log_file(folder() / "replaced.events", replaced);
      if (kept.size() != bytes.size()) replace_log_file(file, kept);
    }
    file_.clear();
  }

  void flush() override {
    if (unwritten_.empty()) return;
    if (file_.empty()) {
      // TensorBoard reads files in the order of their names, and several may be made within a second.
      const std::string number = std::to_string(1'000'000 + own_files().size()).substr(1);
      const fs::path file =
          folder() / concat(kEventFilePrefix, std::time(nullptr), '.', number, '.', host_name(), kOwnSuffix);
      append_to_log_file(file, events::version_record());
      file_ = file;
    }
    append_to_log_file(file_, unwritten_);
    unwritten_.clear();
  }

 private:
  void take_up() override {
    for (const fs::path& file : own_files()) {
      const std::string bytes = read_log_file(file);
      for (const events::Record& record : events::records_in(bytes)) note(std::string(record.tag), record.step);
    }
  }

  void note(const std::string& tag, std::int64_t step) {
    std::int64_t& last = last_steps_.try_emplace(tag, step).first->second;
    last = std::max(last, step);
  }

  [[nodiscard]] std::set<fs::path> own_files() const {
    std::set<fs::path> files;
    for (const fs::path& file : fs::directory_iterator(folder())) {
      if (file.filename().string().starts_with(kEventFilePrefix) && file.extension() == kOwnSuffix) files.insert(file);
    }
    return files;
  }

  fs::path file_;
  std::string unwritten_;
  std::map<std::string, std::int64_t> last_steps_;
};

}  // namespace

std::shared_ptr<Logger> tensorboard_logger(const std::filesystem::path& root, const LoggerOptions& options) {
  return std::make_shared<TensorBoardLogger>(root, options);
}

}  // namespace heddle
