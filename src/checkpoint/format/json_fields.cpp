#include "checkpoint/format/json_fields.h"

namespace heddle::checkpoint {

Json parse_object(std::string_view text, std::size_t most_bytes, const TakeJson& take) {
  Json json = parse_bounded_json(text, {.most_bytes = most_bytes, .most_nesting = kMostNesting}, take);
  object_of(json);
  return json;
}

const Json::object_t& object_of(const Json& json) {
  if (!json.is_object()) malformed("its JSON has a value of type ", json.type_name(), " where an object belongs");
  return json.get_ref<const Json::object_t&>();
}

const Json::array_t& array_of(const Json& json) {
  if (!json.is_array()) malformed("its JSON has a value of type ", json.type_name(), " where an array belongs");
  return json.get_ref<const Json::array_t&>();
}

std::int64_t count_of(const Json& json) {
  if (!json.is_number_unsigned() || json.get<std::uint64_t>() > std::uint64_t{1} << 62) {
    malformed("its JSON has ", json.is_number() ? json.dump() : json.type_name(), " where a size belongs");
  }
  return json.get<std::int64_t>();
}

Shape shape_of(const Json& json) {
  Shape shape;
  for (const Json& size : array_of(json)) shape.push_back(count_of(size));
  return shape;
}

}  // namespace heddle::checkpoint
