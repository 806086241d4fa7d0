#pragma once

#include <ranges>
#include <span>
#include <sstream>
#include <string>
#include <string_view>

namespace heddle {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());  // ranks compare these texts
  (stream << ... << parts);
  return std::move(stream).str();
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    text += concat(first ? "" : separator, item);
    first = false;
  }
  return text;
}

/// As in "a, b, and 3 more".
template <class Range>
std::string join_first(const Range& items, std::size_t most, std::string_view separator = ", ") {
  const std::string listed = join(items | std::views::take(most), separator);
  return items.size() > most ? concat(listed, separator, "and ", items.size() - most, " more") : listed;
}

/// "rank 1", "ranks 0, 2" or "ranks 0-7, 9", of ranks in rising order.
std::string name_ranks(std::span<const int> ranks);

/// Writes one line to stderr in one piece, so that ranks do not garble each other's.
void notice(std::string_view text);

}  // namespace heddle
