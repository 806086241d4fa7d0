#pragma once

#include <new>
#include <string_view>

#include "base/bounded_json.h"
#include "checkpoint/format/contents.h"

/// The fields of parsed JSON, each checked for its type. A wrong one is `Damaged`.
namespace heddle::checkpoint {

/// Parses an object, within `JsonRules`' default limits. Call it inside `reading_json`.
Json parse_object(std::string_view text, std::size_t most_bytes = kMostHeaderBytes, const TakeJson& take = {});

const Json::object_t& object_of(const Json& json);
const Json::array_t& array_of(const Json& json);
/// A whole number from 0 to 2^62.
std::int64_t count_of(const Json& json);
Shape shape_of(const Json& json);

/// Runs `read`, and turns bad JSON, a missing field or a wrong type into `Damaged`.
template <class Read>
auto reading_json(const Read& read) {
  try {
    return read();
  } catch (const BadJson& error) {
    malformed(error.what());
  } catch (const Json::exception& error) {
    malformed("its JSON is not as it should be: ", problem_in(error));
  } catch (const std::bad_alloc&) {
    throw CheckpointError("its JSON needs more memory than this process may have");
  }
}

}  // namespace heddle::checkpoint
