#include <c10/core/DeviceType.h>
#include <heddle/options.h>

#include <algorithm>
#include <cctype>
#include <ostream>
#include <vector>

#include "base/text.h"

namespace heddle {
namespace {

UsageError invalid_devices(std::string_view text) {
  return UsageError(concat("[options] devices = ", text, " is not valid. Give a count of at least 1, \"auto\", or ",
                           "distinct ids such as \"0,2\" (\"0,\" for device 0 alone)."));
}

}  // namespace

namespace detail {

std::string_view parse_choice(std::string_view option, std::span<const Spelling> spellings, std::string_view text) {
  const auto same_letter = [](char known, unsigned char given) { return known == std::tolower(given); };
  std::vector<std::string_view> valid;
  for (const Spelling& spelling : spellings) {
    if (std::ranges::equal(spelling.text, text, same_letter)) {
      return spelling.means.empty() ? spelling.text : spelling.means;
    }
    valid.push_back(spelling.text);
  }
  throw UsageError(concat("[options] unknown ", option, " \"", text, "\". Valid names: ", join(valid), "."));
}

std::ostream& print(std::ostream& stream, std::string_view text) { return stream << text; }

std::string_view AcceleratorNames::parse(std::string_view text) {
  std::vector<Spelling> spellings(kSpellings.begin(), kSpellings.end());
  if (c10::is_privateuse1_backend_registered()) {
    static const std::string kRegistered = c10::get_privateuse1_backend();  // LibTorch allows no renaming
    spellings.insert(spellings.begin() + 1, {kRegistered});
  }
  return parse_choice("accelerator", spellings, text);
}

std::string_view StrategyNames::parse(std::string_view text) { return parse_choice("strategy", kSpellings, text); }

std::string_view PrecisionNames::parse(std::string_view text) { return parse_choice("precision", kSpellings, text); }

std::string_view NonFiniteLossNames::parse(std::string_view text) {
  return parse_choice("non_finite_loss", kSpellings, text);
}

std::string_view GradientCompressionNames::parse(std::string_view text) {
  return parse_choice("gradient_compression", kSpellings, text);
}

}  // namespace detail

Devices::Devices(int count) : count_(std::max(count, 0)) {
  if (count < 1 && count != -1) throw invalid_devices(std::to_string(count));
}

void Devices::parse(std::string_view text) {
  if (!read(text)) throw invalid_devices(concat('"', text, '"'));
}

std::ostream& operator<<(std::ostream& stream, const Devices& devices) {
  if (devices.count_ == 0) return stream << "auto";
  if (!devices.listed_) return stream << devices.count_;
  const std::vector<int> ids(devices.ids().begin(), devices.ids().end());
  return stream << join(ids, ",") + (ids.size() == 1 ? "," : "");
}

}  // namespace heddle
