#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "logging/log_file.h"

namespace heddle {

inline constexpr std::string_view kStepHeading = "step";

/// Reads metrics.csv row by row. Cells keep their quotes. A last line that a crash cut short is left out; anything else
/// that is wrong throws an `Error` that names the file.
class MetricsReader {
 public:
  explicit MetricsReader(const std::filesystem::path& path);

  [[nodiscard]] const std::vector<std::string>& headings() const { return headings_; }
  /// Moves to the next row. False at the end.
  bool next();
  /// One for each heading, valid until `next`.
  [[nodiscard]] const std::vector<std::string_view>& cells() const { return cells_; }
  [[nodiscard]] std::int64_t step() const { return step_; }

 private:
  bool next_line();

  LogReader file_;
  std::vector<std::string> headings_;
  std::vector<std::string_view> cells_;
  std::size_t step_column_ = 0;
  std::size_t row_ = 0;
  std::int64_t step_ = 0;
};

}  // namespace heddle
