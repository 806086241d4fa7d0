#include "config/json_file.h"

#include <heddle/error.h>

#include <cerrno>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <set>
#include <system_error>

#include "base/text.h"

namespace heddle {
namespace {

using nlohmann::json;

void flatten(const json& node, const std::string& path, std::map<std::string, JsonFile::Value>& values) {
  if (node.is_structured()) {
    for (const auto& [key, child] : node.items()) flatten(child, path.empty() ? key : concat(path, ".", key), values);
  } else if (node.is_boolean()) {
    values[path] = node.get<bool>();
  } else if (node.is_number()) {
    values[path] = node.get<double>();
  } else if (node.is_string() && node != "auto") {
    values[path] = node.get<std::string>();
  } else {
    values[path] = std::monostate();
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
  const std::string content = concat(file.rdbuf());
  if (content.find('\0') != std::string::npos) fail("this is not UTF-8 text. If it is UTF-16, save it as UTF-8");

  // The parser would silently keep the last of two equal keys.
  std::vector<std::set<std::string>> open_objects;
  const auto refuse_repeats = [&](int /*depth*/, json::parse_event_t event, const json& parsed) {
    if (event == json::parse_event_t::object_start) open_objects.emplace_back();
    if (event == json::parse_event_t::object_end) open_objects.pop_back();
    if (event == json::parse_event_t::key && !open_objects.back().insert(parsed.get<std::string>()).second) {
      fail("the key " + parsed.dump() + " appears twice in one object");
    }
    return true;
  };
  json root;
  try {
    root = json::parse(content, refuse_repeats, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const json::exception& error) {
    const std::string message = error.what();  // "[json.exception...] parse error at line 3, column 5: ..."
    fail(message.substr(message.find("] ") + 2));
  }
  if (!root.is_object()) fail("it must hold one JSON object, in braces");
  flatten(root, "", unread_);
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
