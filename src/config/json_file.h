#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

namespace heddle {

/// A JSON object that a person wrote, as values under dotted paths: {"a": {"b": [7]}} has 7 at "a.b.0".
/// Null and "auto" count as absent. Errors are `UsageError`s that name the file, and the line or the key.
class JsonFile {
 public:
  using Value = std::variant<std::monostate, bool, double, std::string>;

  explicit JsonFile(std::filesystem::path path);

  /// For a key that may be either a switch or a section.
  [[nodiscard]] bool has_flag(const std::string& key) const;
  /// Whether the file leaves this value to the program, rather than to a default.
  [[nodiscard]] bool is_auto(const std::string& key) const { return automatic_.contains(key); }

  std::optional<bool> flag(const std::string& key);
  std::optional<double> number(const std::string& key, double least);
  /// Also accepts a whole number that is written as 2e8.
  std::optional<std::int64_t> integer(const std::string& key, std::int64_t least, std::int64_t most);
  std::optional<std::string> text(const std::string& key);
  /// The numbers and switches below `key`, by the rest of their paths.
  std::map<std::string, double> numbers_under(const std::string& key);

  /// The paths that none of the above has asked for.
  [[nodiscard]] std::vector<std::string> unread_keys() const;

  [[noreturn]] void fail(const std::string& problem) const;

 private:
  template <class T>
  std::optional<T> take(const std::string& key, const std::string& expected);

  std::filesystem::path path_;
  std::map<std::string, Value> unread_;
  std::set<std::string> automatic_;
};

}  // namespace heddle
