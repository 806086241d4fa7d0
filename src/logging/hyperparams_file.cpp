#include "logging/hyperparams_file.h"

#include <charconv>
#include <cmath>
#include <locale>
#include <sstream>

#include "base/text.h"
#include "logging/number_text.h"

namespace heddle {
namespace {

std::string text_of(const std::string& text) {
  constexpr std::string_view kHexDigits = "0123456789abcdef";
  std::string quoted = "\"";
  for (const char character : text) {
    const auto code = static_cast<unsigned char>(character);
    if (character == '"' || character == '\\') quoted += '\\';
    if (code < 0x20 || code == 0x7f) {
      quoted += {'\\', 'x', kHexDigits[code / 16], kHexDigits[code % 16]};
    } else {
      quoted += character;
    }
  }
  return quoted + '"';
}

std::string text_of(bool flag) { return flag ? "true" : "false"; }
std::string text_of(std::int64_t number) { return std::to_string(number); }

std::string text_of(double number) {
  if (std::isnan(number)) return ".nan";
  if (std::isinf(number)) return number > 0 ? ".inf" : "-.inf";
  std::string text = shortest_text(number);
  // Without a point, YAML 1.1 reads 1e-05 as text and 2 as an integer.
  return text.find('.') != std::string::npos ? text : text.insert(std::min(text.find('e'), text.size()), ".0");
}

std::string line_of(const std::string& name, const Hyperparam& setting) {
  return concat(text_of(name), ": ", std::visit([](const auto& value) { return text_of(value); }, setting.value));
}

// These two are not a full YAML parser. Their result is used only if writing it gives the same line again.

std::string read_quoted(std::istream& line) {
  std::string text;
  line.ignore();
  for (char character = 0; line.get(character) && character != '"'; text += character) {
    if (character != '\\' || !line.get(character) || character != 'x') continue;
    std::string digits(2, '0');
    line.read(digits.data(), 2);
    std::from_chars(digits.data(), digits.data() + 2, character, 16);
  }
  return text;
}

Hyperparam read_value(std::istream& line) {
  if (line.peek() == '"') return read_quoted(line);
  std::string word;
  line >> word;
  if (word == "true" || word == "false") return word == "true";
  if (word == ".nan") return NAN;
  if (word.ends_with(".inf")) return word[0] == '-' ? -INFINITY : INFINITY;
  const auto number = [&](auto value) -> Hyperparam {
    std::istringstream digits(word);  // not from_chars, which reads no double in Apple's older C++ libraries
    digits.imbue(std::locale::classic());
    digits >> value;
    return value;
  };
  return word.find('.') != std::string::npos ? number(0.0) : number(std::int64_t{0});
}

}  // namespace

std::string yaml_of(const std::map<std::string, Hyperparam>& values) {
  std::string yaml;
  for (const auto& [name, setting] : values) yaml += line_of(name, setting) + '\n';
  return yaml;
}

StoredHyperparams hyperparams_in(const std::string& yaml) {
  StoredHyperparams stored;
  std::istringstream lines(yaml);
  for (std::string text; std::getline(lines, text);) {
    std::istringstream line(text);
    const std::string name = read_quoted(line);
    const Hyperparam setting = read_value(line.ignore(2));
    if (line_of(name, setting) == text) {
      stored.values.insert_or_assign(name, setting);
    } else {
      stored.other_lines += text + '\n';
    }
  }
  return stored;
}

}  // namespace heddle
