#include "base/text.h"

#include <cstdio>
#include <vector>

namespace heddle {

std::string name_ranks(std::span<const int> ranks) {
  std::vector<std::string> runs;
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t length = 1;
    while (first + length < ranks.size() && ranks[first + length] == ranks[first + length - 1] + 1) ++length;
    if (length < 4) length = 1;
    runs.push_back(length == 1 ? concat(ranks[first]) : concat(ranks[first], "-", ranks[first + length - 1]));
    first += length;
  }
  return (ranks.size() == 1 ? "rank " : "ranks ") + join(runs);
}

void notice(std::string_view text) { std::fputs(concat("[heddle] ", text, '\n').c_str(), stderr); }

}  // namespace heddle
