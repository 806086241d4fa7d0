#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// JSON for the small values that processes send each other. This header spares its users nlohmann/json's, which is
/// slow to compile.
namespace heddle {

/// One line of ASCII. Strings may hold any bytes, as keys and paths do: each byte is written as one Latin-1 character.
/// `Value` is a `vector` of `string`, `int` or `int64_t`, or a `map<string, uint64_t>`.
template <class Value>
std::string encode_json(const Value& value);

/// Empty unless `text` is JSON for a `Value`.
template <class Value>
std::optional<Value> decode_json(std::string_view text);

}  // namespace heddle
