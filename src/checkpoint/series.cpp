#include "checkpoint/series.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "base/lower_case.h"

namespace heddle::checkpoint {
namespace {

constexpr std::string_view kDecimalDigits = "0123456789";

struct NumberInName {
  std::size_t start;
  std::size_t length;
};

/// The runs of `characters` that hold a decimal digit, the last first, so that replacing one does not move the rest.
std::vector<NumberInName> numbers_in(std::string_view name, std::string_view characters) {
  std::vector<NumberInName> numbers;
  for (std::size_t last = 0; (last = name.find_last_of(characters)) != std::string_view::npos;) {
    const std::size_t start = name.find_last_not_of(characters, last) + 1;
    if (name.find_first_of(kDecimalDigits, start) <= last) numbers.push_back({start, last + 1 - start});
    name = name.substr(0, start);
  }
  return numbers;
}

/// As in "epoch=", "model_epoch" and "modelEpoch-", but not in "nepoch".
bool ends_with_epoch_label(std::string text) {
  constexpr std::string_view kLabel = "epoch";
  if (!text.empty() && std::string_view("=-_.: ").find(text.back()) != std::string_view::npos) text.pop_back();
  const std::string lower = in_lower_case(text);
  if (!lower.ends_with(kLabel)) return false;
  const std::size_t start = text.size() - kLabel.size();
  return start == 0 || lower[start - 1] < 'a' || lower[start - 1] > 'z' || text.ends_with("Epoch");
}

}  // namespace

std::string series_of(std::string name) {
  const std::vector<NumberInName> numbers = numbers_in(name, kDecimalDigits);
  const auto epoch = std::ranges::find_if(
      numbers, [&](const NumberInName& number) { return ends_with_epoch_label(name.substr(0, number.start)); });
  // The decimals of a metric count nothing, and would put those of one integer part in a series.
  const bool ends_in_decimals = numbers.size() > 1 && epoch != numbers.begin() + 1 &&
                                numbers[1].start + numbers[1].length + 1 == numbers[0].start &&
                                name[numbers[0].start - 1] == '.';
  for (auto number = numbers.begin(); number != numbers.end(); ++number) {
    if (number == numbers.begin() || (number == epoch && !ends_in_decimals))
      name.replace(number->start, number->length, "0");
  }
  return name;
}

std::string outline_of(std::string name) {
  for (const NumberInName& number : numbers_in(name, "0123456789abcdef"))
    name.replace(number.start, number.length, "0");
  return name;
}

}  // namespace heddle::checkpoint
