#pragma once

#include <cstddef>
#include <functional>
#include <nlohmann/json.hpp>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

/// JSON from a file, which may hold anything. Parsed values take up to 50 times the memory of their text, and code that
/// walks them recurses, so the text's size alone is no protection.
namespace heddle {

using Json = nlohmann::json;

struct JsonRules {
  std::size_t most_bytes;
  /// Every number, string, list and object counts as one. The default fits in 400 MB.
  std::size_t most_values = std::size_t{1} << 21;
  std::size_t most_nesting = 32;
  /// For a file that a person wrote: comments are allowed, and a key that comes twice in one object is not.
  bool is_handwritten = false;
};

/// The text is not JSON, or breaks a rule. The message is a clause, to which the caller adds the file's name.
class BadJson : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Is offered each finished value, with the keys that lead to it; a list's elements have the key "". A value for which
/// it returns true is left out of the result, and no longer counts towards `most_values`.
using TakeJson = std::function<bool(std::span<const std::string> path, const Json& value)>;

/// Stops at the first byte that breaks a rule.
Json parse_bounded_json(std::string_view text, const JsonRules& rules, const TakeJson& take = {});

/// The message without the library's prefix, and cut short, since it may quote any amount of the text.
std::string problem_in(const Json::exception& error);

}  // namespace heddle
