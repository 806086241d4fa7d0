#include <heddle/logger.h>

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <functional>
#include <set>
#include <utility>

#include "base/text.h"
#include "logging/event_file.h"
#include "logging/folder_logger.h"
#include "logging/log_file.h"
#include "logging/logged_steps.h"
#include "os/socket.h"

namespace heddle {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kOwnSuffix = ".heddle";

/// Visits the records up to the first that is cut short or damaged, and leaves `file` there.
void read_records(LogReader& file, const std::function<void(const events::Record&)>& visit) {
  constexpr std::size_t kMostRecordBytes = 4 * kMostLogPieceBytes;  // one holds all the hyperparameters
  while (file.read_more()) {
    for (const events::Record& record : events::records_in(file.window())) {
      visit(record);
      file.consume(record.bytes.size());
    }
    const auto needed = events::bytes_of_first_record(file.window());
    if (!needed || *needed <= file.window().size()) return;
    if (*needed > kMostRecordBytes)
      refuse_log_file(file.path(), concat("a record has more than ", kMostRecordBytes, " bytes"));
  }
}

/// Each process of a run writes a file of its own, which a TensorBoard that is watching then turns to.
class TensorBoardLogger final : public FolderLogger {
 public:
  using FolderLogger::FolderLogger;

  void log_metrics(const std::map<std::string, double>& metrics, std::int64_t step) override {
    for (const auto& [name, value] : metrics) {
      const std::string tag = events::as_utf8(name);
      unwritten_ += events::scalar_record(tag, value, step);
      steps_.note_unwritten(tag, step);
    }
  }

  bool log_media(const std::string& name, const Media& media, std::int64_t step) override {
    const std::string tag = events::as_utf8(name);
    unwritten_ += events::media_record(tag, media, step);
    steps_.note_unwritten(tag, step);
    return true;
  }

  void log_hyperparams(const std::map<std::string, Hyperparam>& values) override {
    const auto all = add_hyperparams(values);
    const std::string tag(events::kHyperparamsTag);
    discard({tag}, 0);  // TensorBoard shows only the first
    unwritten_ += events::hyperparams_record(all);
    steps_.note_unwritten(tag, 0);
  }

  /// TensorBoard's own way to purge takes one step for all tags, and some may count epochs.
  void discard(const std::vector<std::string>& names, std::int64_t step) override {
    std::vector<std::string> tags(names.size());
    std::ranges::transform(names, tags.begin(), events::as_utf8);
    if (steps_.has_unwritten(tags)) flush();
    steps_.discard(tags, step);
  }

  void flush() override {
    if (steps_.discards() > 0) {
      file_.clear();
      for (const fs::path& file : own_files()) {
        if (has_discarded(file)) rewrite(file);
      }
    }
    if (!unwritten_.empty()) {
      if (file_.empty()) file_ = start_file();
      append_to_log_file(file_, unwritten_);
      unwritten_.clear();
    }
    steps_.note_flushed();
  }

 private:
  void take_up() override {
    for (const fs::path& path : own_files()) {
      LogReader file(path);
      read_records(file, [&](const events::Record& record) {
        steps_.note_written(record.tag, record.step);
        if (steps_.name_bytes() > kMostLogPieceBytes)
          refuse_log_file(path, concat("its names have more than ", kMostLogPieceBytes, " bytes"));
      });
    }
  }

  [[nodiscard]] bool has_discarded(const fs::path& path) const {
    bool found = false;
    LogReader file(path);
    read_records(file,
                 [&](const events::Record& record) { found = found || steps_.discard_of(record.tag, record.step); });
    return found;
  }

  void rewrite(const fs::path& path) const {
    LogReader file(path);
    LogDraft kept(path);
    std::string replaced;
    const auto set_aside = [&] { append_to_log_file(folder() / "replaced.events", std::exchange(replaced, {})); };
    read_records(file, [&](const events::Record& record) {
      if (!steps_.discard_of(record.tag, record.step)) return kept.append(record.bytes);
      if (record.tag != events::kHyperparamsTag) replaced += record.bytes;
      if (replaced.size() > kMostLogPieceBytes / 4) set_aside();
    });
    // What follows a damaged record is of no use to TensorBoard, but somebody may want to repair it.
    for (bool has_more = true; has_more; has_more = file.read_more()) {
      kept.append(file.window());
      file.consume(file.window().size());
    }
    if (!replaced.empty()) set_aside();
    kept.commit();
  }

  /// TensorBoard reads files in the order of their names. Several may be made within a second, or after the clock has
  /// stepped back.
  [[nodiscard]] fs::path start_file() const {
    const std::set<fs::path> earlier = own_files();
    std::int64_t time = std::time(nullptr);
    for (const fs::path& file : earlier)
      time =
          std::max<std::int64_t>(time, std::strtoll(&file.filename().string()[kEventFilePrefix.size()], nullptr, 10));
    const std::string number = std::to_string(1'000'000 + earlier.size()).substr(1);
    fs::path file = folder() / concat(kEventFilePrefix, time, '.', number, '.', host_name(), kOwnSuffix);
    append_to_log_file(file, events::version_record());
    return file;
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
  LoggedSteps steps_;
};

}  // namespace

std::shared_ptr<Logger> tensorboard_logger(const std::filesystem::path& root, const LoggerOptions& options) {
  return std::make_shared<TensorBoardLogger>(root, options);
}

}  // namespace heddle
