#include "config/json_file.h"

#include <heddle/error.h>

#include <cerrno>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <system_error>

#include "base/bounded_json.h"
#include "base/text.h"

namespace heddle {
namespace {

constexpr JsonRules kHandwritten{.most_bytes = std::size_t{4} << 20, .most_values = 65536, .is_handwritten = true};
constexpr std::size_t kLongestPath = 1024;  // every value keeps a copy of its path

void flatten(const Json& node, const std::string& path, std::map<std::string, JsonFile::Value>& values,
             std::set<std::string>& automatic) {
  if (path.size() > kLongestPath) {
    throw BadJson(concat("a key, with those around it, is longer than ", kLongestPath, " bytes"));
  }
  if (node.is_structured()) {
    for (const auto& [key, child] : node.items())
      flatten(child, path.empty() ? key : concat(path, ".", key), values, automatic);
  } else if (node.is_boolean()) {
    values[path] = node.get<bool>();
  } else if (node.is_number()) {
    values[path] = node.get<double>();
  } else if (node.is_string() && node != "auto") {
    values[path] = node.get<std::string>();
  } else {
    values[path] = std::monostate();
    if (node.is_string()) automatic.insert(path);
  }
}

std::string quote(const JsonFile::Value& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return concat(std::quoted(*text));
  if (const auto* number = std::get_if<double>(&value)) return concat(*number);
  return std::get<bool>(value) ? "true" : "false";
}

}  // namespace

JsonFile::JsonFile(std::filesystem::path path) : path_(std::move(path)) {
  if (std::filesystem::is_directory(path_)) fail("this is a folder, not a file");
  std::ifstream file(path_, std::ios::binary);
  if (!file) fail("cannot open it: " + std::generic_category().message(errno));
  // The path may be a pipe, which has no size to ask for.
  std::string content;
  for (char byte = 0; content.size() <= kHandwritten.most_bytes && file.get(byte);) content += byte;
  if (content.size() > kHandwritten.most_bytes) fail(concat("it has more than ", kHandwritten.most_bytes, " bytes"));
  if (content.find('\0') != std::string::npos) fail("this is not UTF-8 text. If it is UTF-16, save it as UTF-8");
  try {
    const Json root = parse_bounded_json(content, kHandwritten);
    if (!root.is_object()) fail("it must hold one JSON object, in braces");
    flatten(root, "", unread_, automatic_);
  } catch (const BadJson& error) {
    fail(error.what());
  }
}

void JsonFile::fail(const std::string& problem) const {
  throw UsageError(concat("[config] ", path_.string(), ": ", problem, "."));
}

template <class T>
std::optional<T> JsonFile::take(const std::string& key, const std::string& expected) {
  const auto entry = unread_.extract(key);
  if (const auto below = unread_.lower_bound(key + ".");
      below != unread_.end() && below->first.starts_with(key + ".")) {
    fail(concat(key, " must be ", expected, ", not a list or an object"));
  }
  if (!entry || std::holds_alternative<std::monostate>(entry.mapped())) return std::nullopt;
  if (const T* value = std::get_if<T>(&entry.mapped())) return *value;
  fail(concat(key, " must be ", expected, " or \"auto\", not ", quote(entry.mapped())));
}

bool JsonFile::has_flag(const std::string& key) const {
  const auto found = unread_.find(key);
  return found != unread_.end() && std::holds_alternative<bool>(found->second);
}

std::optional<bool> JsonFile::flag(const std::string& key) { return take<bool>(key, "true, false"); }

std::optional<std::string> JsonFile::text(const std::string& key) { return take<std::string>(key, "a name in quotes"); }

std::optional<double> JsonFile::number(const std::string& key, double least) {
  const auto value = take<double>(key, "a number");
  if (value && *value < least) fail(concat(key, " must be at least ", least, ", not ", *value));
  return value;
}

std::optional<std::int64_t> JsonFile::integer(const std::string& key, std::int64_t least, std::int64_t most) {
  const auto value = take<double>(key, "a whole number");
  if (!value) return std::nullopt;
  if (*value != std::floor(*value) || *value < static_cast<double>(least) || *value > static_cast<double>(most)) {
    fail(concat(key, " must be a whole number from ", least, " to ", most, ", not ", *value));
  }
  return static_cast<std::int64_t>(*value);
}

std::map<std::string, double> JsonFile::numbers_under(const std::string& key) {
  std::map<std::string, double> numbers;
  std::erase_if(unread_, [&](const auto& entry) {
    const auto& [path, value] = entry;
    if (!path.starts_with(key + ".") || std::holds_alternative<std::string>(value)) return false;
    const std::string name = path.substr(key.size() + 1);
    if (const auto* number = std::get_if<double>(&value)) numbers[name] = *number;
    if (const auto* on = std::get_if<bool>(&value)) numbers[name] = *on ? 1 : 0;
    return true;
  });
  return numbers;
}

std::vector<std::string> JsonFile::unread_keys() const {
  std::vector<std::string> keys;
  keys.reserve(unread_.size());
  for (const auto& entry : unread_) keys.push_back(entry.first);
  return keys;
}

}  // namespace heddle
