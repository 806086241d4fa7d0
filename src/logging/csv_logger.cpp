#include <heddle/logger.h>

#include <algorithm>
#include <set>
#include <utility>

#include "base/text.h"
#include "logging/folder_logger.h"
#include "logging/log_file.h"
#include "logging/logged_steps.h"
#include "logging/metrics_reader.h"
#include "logging/number_text.h"

namespace heddle {
namespace {

/// Cells by heading, as they stand in the file.
using Row = std::map<std::string, std::string>;

std::string heading_of(const std::string& name) {
  // A spreadsheet would run these as formulas, quoted or not.
  std::string text = name.find_first_of("=+-@\t\r'") == 0 ? '\'' + name : name;
  if (text.find_first_of(",;\"\n\r") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char character : text) quoted.append(character == '"' ? 2 : 1, character);
  return quoted + '"';
}

/// Collects the lines for replaced.csv, by name as far as a few megabytes of memory allow.
class ReplacedValues {
 public:
  ReplacedValues(std::filesystem::path path, std::size_t names) : path_(std::move(path)), by_name_(names) {}

  void add(std::size_t name_number, std::string_view heading, std::int64_t step, std::string_view value) {
    constexpr std::size_t kMostHeldBytes = std::size_t{4} << 20;
    const std::string line = std::string(heading) + ',' + std::to_string(step) + ',' + std::string(value) + '\n';
    by_name_[name_number] += line;
    held_bytes_ += line.size();
    if (held_bytes_ > kMostHeldBytes) write();
  }

  void write() {
    if (std::exchange(held_bytes_, 0) == 0) return;
    std::string text = exists(path_) ? "" : "name,step,value\n";
    for (std::string& lines : by_name_) text += std::exchange(lines, {});
    append_to_log_file(path_, text);
  }

 private:
  std::filesystem::path path_;
  std::vector<std::string> by_name_;
  std::size_t held_bytes_ = 0;
};

class CsvLogger final : public FolderLogger {
 public:
  using FolderLogger::FolderLogger;

  void log_metrics(const std::map<std::string, double>& metrics, std::int64_t step) override {
    Row& row = unwritten_.emplace_back(Row{{std::string(kStepHeading), std::to_string(step)}});
    for (const auto& [name, value] : metrics) {
      const std::string heading = heading_of(name);
      row[heading] = shortest_text(value);
      steps_.note_unwritten(heading, step);
      must_rewrite_ |= headings_.insert(heading).second;
    }
  }

  void discard(const std::vector<std::string>& names, std::int64_t step) override {
    std::vector<std::string> headings(names.size());
    std::ranges::transform(names, headings.begin(), heading_of);
    if (steps_.has_unwritten(headings)) flush();
    steps_.discard(headings, step);
  }

  void flush() override {
    if (must_rewrite_ || steps_.discards() > 0) {
      rewrite();
    } else {
      append_to_log_file(path(), unwritten_lines());
    }
    unwritten_.clear();
    steps_.note_flushed();
    must_rewrite_ = false;
  }

 private:
  [[nodiscard]] std::filesystem::path path() const { return folder() / kCsvFile; }

  void take_up() override {
    MetricsReader file(path());
    while (file.next()) {
      for (std::size_t column = 0; column < file.cells().size(); ++column) {
        if (!file.cells()[column].empty()) steps_.note_written(file.headings()[column], file.step());
      }
    }
    must_rewrite_ = true;  // the columns may be in another order, and the last line cut short
  }

  [[nodiscard]] std::string unwritten_lines() const {
    std::string text;
    for (const Row& row : unwritten_) {
      auto cell = row.begin();  // both are sorted
      for (const std::string& heading : headings_) {
        if (cell != row.end() && cell->first == heading) text += cell++->second;
        text += ',';
      }
      text.back() = '\n';
    }
    return text;
  }

  /// Copies the file's rows to a new one with all the headings, without the discarded values, and adds the unwritten.
  void rewrite() {
    MetricsReader file(path());
    headings_.insert(file.headings().begin(), file.headings().end());
    const std::vector<std::string_view> sorted(headings_.begin(), headings_.end());
    std::vector<std::size_t> places(file.headings().size());
    std::ranges::transform(file.headings(), places.begin(), [&](std::string_view heading) {
      return std::ranges::lower_bound(sorted, heading) - sorted.begin();
    });

    LogDraft draft(path());
    draft.append(join(headings_, ",") + '\n');
    ReplacedValues replaced(folder() / "replaced.csv", steps_.discards());
    std::vector<std::string_view> cells(sorted.size());
    for (std::string line; file.next(); line.clear()) {
      std::size_t kept = 0;
      bool has_lost = false;
      for (std::size_t column = 0; column < places.size(); ++column) {
        const std::string_view cell = file.cells()[column];
        if (cell.empty()) continue;
        if (const auto discard = steps_.discard_of(file.headings()[column], file.step())) {
          replaced.add(*discard, file.headings()[column], file.step(), cell);
          has_lost = true;
        } else {
          cells[places[column]] = cell;
          ++kept;
        }
      }
      for (std::string_view& cell : cells) {
        if (!cell.empty()) line += std::exchange(cell, {});
        line += ',';
      }
      line.back() = '\n';
      if (kept > 1 || !has_lost) draft.append(line);  // unless its step is all that is left
    }
    draft.append(unwritten_lines());
    replaced.write();
    draft.commit();
  }

  std::set<std::string> headings_ = {std::string(kStepHeading)};
  std::vector<Row> unwritten_;
  LoggedSteps steps_;  // by heading
  bool must_rewrite_ = false;
};

}  // namespace

std::shared_ptr<Logger> csv_logger(const std::filesystem::path& root, const LoggerOptions& options) {
  return std::make_shared<CsvLogger>(root, options);
}

}  // namespace heddle
