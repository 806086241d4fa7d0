#pragma once

#include <string>
#include <string_view>

#include "checkpoint/format/json_fields.h"

namespace heddle::checkpoint {

/// Adds the members of a JSON object, without its braces.
void append_fields(std::string& text, const Contents& contents);
/// Adds one member of `section`, which is a field of the contents such as "tensors". False for any other field.
bool add_entry(Contents& contents, std::string_view section, const std::string& key, const Json& value);

/// Sixteen lower-case digits.
std::string to_hex(std::uint64_t number);
std::uint64_t from_hex(std::string_view digits);

}  // namespace heddle::checkpoint
