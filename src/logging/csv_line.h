#pragma once

#include <optional>
#include <string_view>
#include <vector>

namespace heddle {

/// Splits the first line of `text` into `cells`, which keep their quotes, and returns its length with the line break.
/// Empty if the line does not end within `text`. It stops early, with one cell too many, beyond `most_cells`.
inline std::optional<std::size_t> split_csv_line(std::string_view text, std::size_t most_cells,
                                                 std::vector<std::string_view>& cells) {
  cells.clear();
  bool in_quotes = false;
  for (std::size_t start = 0, end = 0; end < text.size(); ++end) {
    in_quotes ^= text[end] == '"';
    if (in_quotes || (text[end] != ',' && text[end] != '\n')) continue;
    std::string_view& cell = cells.emplace_back(text.data() + start, end - start);
    while (cell.ends_with('\r')) cell.remove_suffix(1);
    start = end + 1;
    if (text[end] == '\n' || cells.size() > most_cells) return start;
  }
  return std::nullopt;
}

}  // namespace heddle
