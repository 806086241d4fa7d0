#include "logging/metrics_reader.h"

#include <algorithm>
#include <charconv>

#include "base/text.h"
#include "logging/csv_line.h"

namespace heddle {

MetricsReader::MetricsReader(const std::filesystem::path& path) : file_(path) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";  // as a spreadsheet saves it
  if (file_.read_more() && file_.window().starts_with(kByteOrderMark)) file_.consume(kByteOrderMark.size());
  if (next_line()) headings_.assign(cells_.begin(), cells_.end());
  step_column_ = std::ranges::find(headings_, kStepHeading) - headings_.begin();
}

bool MetricsReader::next() {
  if (!next_line()) return false;
  ++row_;
  if (cells_.size() != headings_.size()) {
    refuse_log_file(file_.path(),
                    concat("row ", row_, " has ", cells_.size(), " cells under ", headings_.size(), " headings"));
  }
  const std::string_view text = step_column_ < cells_.size() ? cells_[step_column_] : "";
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), step_);
  if (error != std::errc() || end != text.data() + text.size())
    refuse_log_file(file_.path(), concat("a row has \"", text.substr(0, 40), "\" as its step"));
  return true;
}

bool MetricsReader::next_line() {
  constexpr std::size_t kMostColumns = std::size_t{1} << 20;
  while (true) {
    const auto length = split_csv_line(file_.window(), kMostColumns, cells_);
    if (cells_.size() > kMostColumns)
      refuse_log_file(file_.path(), concat("a line has more than ", kMostColumns, " cells"));
    if (length.value_or(file_.window().size()) > kMostLogPieceBytes)
      refuse_log_file(file_.path(), concat("a line has more than ", kMostLogPieceBytes, " bytes"));
    if (length) {
      file_.consume(*length);
      if (cells_.size() > 1 || !cells_[0].empty()) return true;
    } else if (!file_.read_more()) {
      // No crash leaves that, and the rows after the quote would be lost.
      if (file_.window().find('\n') != std::string_view::npos) refuse_log_file(file_.path(), "a quote is never closed");
      return false;
    }
  }
}

}  // namespace heddle
