#include <heddle/error.h>
#include <heddle/logger.h>

#include <algorithm>
#include <charconv>
#include <set>
#include <utility>

#include "base/text.h"
#include "logging/folder_logger.h"
#include "logging/log_file.h"
#include "logging/number_text.h"

namespace heddle {
namespace {

const std::string kStep = "step";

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

/// The cells of each whole line, with their quotes. A line that a crash cut short is left out.
std::vector<std::vector<std::string>> lines_of(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);  // as a spreadsheet saves it
  std::vector<std::vector<std::string>> lines;
  std::vector<std::string> cells(1);
  bool in_quotes = false;
  for (const char character : text) {
    in_quotes ^= character == '"';
    if (in_quotes || (character != ',' && character != '\n' && character != '\r')) {
      cells.back() += character;
    } else if (character == ',') {
      cells.emplace_back();
    } else if (character == '\n' && (cells.size() > 1 || !cells[0].empty())) {
      lines.push_back(std::exchange(cells, {""}));
    }
  }
  return lines;
}

class CsvLogger final : public FolderLogger {
 public:
  using FolderLogger::FolderLogger;

  void log_metrics(const std::map<std::string, double>& metrics, std::int64_t step) override {
    Row& row = unwritten_.emplace_back(Row{{kStep, std::to_string(step)}});
    for (const auto& [name, value] : metrics) row[heading_of(name)] = shortest_text(value);
    for (const auto& cell : row) must_rewrite_ |= headings_.insert(cell.first).second;
  }

  void discard(const std::vector<std::string>& names, std::int64_t step) override {
    if (std::ranges::none_of(names, [&](const auto& name) { return headings_.contains(heading_of(name)); })) return;
    read_back();
    std::string replaced;
    for (Row& row : unwritten_) {
      if (step_of(row) < step) continue;
      for (const std::string& name : names) {
        if (const auto cell = row.extract(heading_of(name)))
          replaced += concat(cell.key(), ',', row.at(kStep), ',', cell.mapped(), '\n');
      }
    }
    const std::filesystem::path aside = folder() / "replaced.csv";
    if (!replaced.empty()) append_to_log_file(aside, (exists(aside) ? "" : "name,step,value\n") + replaced);
    std::erase_if(unwritten_, [](const Row& row) { return row.size() == 1; });
  }

  void flush() override {
    if (must_rewrite_) read_back();
    std::string text = must_rewrite_ ? join(headings_, ",") + '\n' : "";
    for (const Row& row : unwritten_) {
      for (const std::string& heading : headings_) {
        if (const auto cell = row.find(heading); cell != row.end()) text += cell->second;
        text += ',';
      }
      text.back() = '\n';
    }
    (must_rewrite_ ? replace_log_file : append_to_log_file)(path(), text);
    unwritten_.clear();
    must_rewrite_ = has_read_back_ = false;
  }

 private:
  [[nodiscard]] std::filesystem::path path() const { return folder() / kCsvFile; }

  void take_up() override { read_back(); }

  [[nodiscard]] std::int64_t step_of(const Row& row) const {
    const std::string text = row.contains(kStep) ? row.at(kStep) : "";
    std::int64_t step = 0;
    if (text.empty() || std::from_chars(text.data(), text.data() + text.size(), step).ptr != text.data() + text.size())
      refuse(concat("a row has \"", text, "\" as its step"));
    return step;
  }

  [[noreturn]] void refuse(const std::string& problem) const {
    throw Error(concat("[log] Cannot go on with ", path().string(), ": ", problem, ". Repair it, or move it away."));
  }

  /// Puts the file's rows before the unwritten ones, for the next flush to write them all anew.
  void read_back() {
    if (has_read_back_) return;
    const auto lines = lines_of(read_log_file(path()));
    std::vector<Row> rows;
    for (std::size_t line = 1; line < lines.size(); ++line) {
      if (lines[line].size() != lines[0].size())
        refuse(concat("row ", line, " has ", lines[line].size(), " cells under ", lines[0].size(), " headings"));
      Row& row = rows.emplace_back();
      for (std::size_t column = 0; column < lines[0].size(); ++column) {
        if (!lines[line][column].empty()) row[lines[0][column]] = lines[line][column];
      }
      std::ignore = step_of(row);
    }
    if (!lines.empty()) headings_.insert(lines[0].begin(), lines[0].end());
    unwritten_.insert(unwritten_.begin(), rows.begin(), rows.end());
    must_rewrite_ = has_read_back_ = true;
  }

  std::set<std::string> headings_ = {kStep};
  std::vector<Row> unwritten_;
  bool must_rewrite_ = false;
  bool has_read_back_ = false;
};

}  // namespace

std::shared_ptr<Logger> csv_logger(const std::filesystem::path& root, const LoggerOptions& options) {
  return std::make_shared<CsvLogger>(root, options);
}

}  // namespace heddle
