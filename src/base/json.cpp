#include "base/json.h"

#include <concepts>
#include <nlohmann/json.hpp>
#include <utility>

namespace heddle {
namespace {

using nlohmann::json;

std::string utf8_of_latin1(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    if (byte >= 0x80) text += static_cast<char>(0xc0 | (byte >> 6));
    text += static_cast<char>(byte >= 0x80 ? byte & 0xbf : byte);
  }
  return text;
}

/// `text` is valid UTF-8, which the parser has checked.
bool read_latin1(std::string_view text, std::string& bytes) {
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto lead = static_cast<unsigned char>(text[i]);
    if (lead > 0xc3) return false;
    bytes += static_cast<char>(lead < 0x80 ? lead : (lead << 6) | (text[++i] & 0x3f));
  }
  return true;
}

json to_node(const std::string& bytes) { return utf8_of_latin1(bytes); }
json to_node(std::integral auto number) { return number; }

template <class Item>
json to_node(const std::vector<Item>& items) {
  json array = json::array();
  for (const Item& item : items) array.push_back(to_node(item));
  return array;
}

template <class Item>
json to_node(const std::map<std::string, Item>& items) {
  json object = json::object();
  for (const auto& [key, item] : items) object[utf8_of_latin1(key)] = to_node(item);
  return object;
}

bool read_node(const json& node, std::string& bytes) {
  return node.is_string() && read_latin1(node.get_ref<const std::string&>(), bytes);
}

template <std::integral Number>
bool read_node(const json& node, Number& number) {
  if (!node.is_number_integer()) return false;
  number = node.get<Number>();
  return node.is_number_unsigned() ? std::in_range<Number>(node.get<std::uint64_t>())
                                   : std::in_range<Number>(node.get<std::int64_t>());
}

template <class Item>
bool read_node(const json& node, std::vector<Item>& items) {
  if (!node.is_array()) return false;
  for (const json& element : node) {
    if (!read_node(element, items.emplace_back())) return false;
  }
  return true;
}

template <class Item>
bool read_node(const json& node, std::map<std::string, Item>& items) {
  if (!node.is_object()) return false;
  for (const auto& [name, element] : node.get_ref<const json::object_t&>()) {
    std::string key;
    if (!read_latin1(name, key) || !read_node(element, items[key])) return false;
  }
  return true;
}

}  // namespace

template <class Value>
std::string encode_json(const Value& value) {
  return to_node(value).dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true);
}

template <class Value>
std::optional<Value> decode_json(std::string_view text) {
  Value value;
  if (!read_node(json::parse(text, nullptr, /*allow_exceptions=*/false), value)) return std::nullopt;
  return value;
}

template std::string encode_json(const std::vector<std::string>&);
template std::string encode_json(const std::vector<int>&);
template std::string encode_json(const std::vector<std::int64_t>&);
template std::string encode_json(const std::map<std::string, std::uint64_t>&);
template std::optional<std::vector<std::string>> decode_json(std::string_view);
template std::optional<std::vector<int>> decode_json(std::string_view);
template std::optional<std::vector<std::int64_t>> decode_json(std::string_view);
template std::optional<std::map<std::string, std::uint64_t>> decode_json(std::string_view);

}  // namespace heddle
