#include "checkpoint/format/contents_json.h"

#include <bit>
#include <charconv>
#include <cmath>
#include <utility>

namespace heddle::checkpoint {
namespace {

constexpr std::string_view kDigits = "0123456789abcdef";

bool is_utf8(const std::string& text) {
  try {
    std::ignore = Json(text).dump();
    return true;
  } catch (const Json::type_error&) {
    return false;
  }
}

/// JSON has no infinity, NaN or binary string.
Json json_of(const Scalar& value) {
  if (const auto* number = std::get_if<double>(&value); number != nullptr && !std::isfinite(*number)) {
    return {{"float_bits", to_hex(std::bit_cast<std::uint64_t>(*number))}};
  }
  if (const auto* text = std::get_if<std::string>(&value); text != nullptr && !is_utf8(*text)) {
    std::string digits;
    for (const unsigned char byte : *text) digits += {kDigits[byte / 16], kDigits[byte % 16]};
    return {{"bytes", digits}};
  }
  return std::visit([](const auto& plain) { return Json(plain); }, value);
}

Scalar scalar_of(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return json.get<std::uint64_t>();
  if (json.is_number_integer()) return json.get<std::int64_t>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  if (json.contains("float_bits")) return std::bit_cast<double>(from_hex(json["float_bits"].get<std::string>()));
  const auto digits = json.at("bytes").get<std::string>();
  std::string text;
  for (std::size_t i = 0; i < digits.size(); i += 2)
    text += static_cast<char>(from_hex(std::string_view(digits).substr(i, 2)));
  return text;
}

Json json_of(const StoredTensor& tensor) {
  Json parts = Json::array();
  for (const StoredPart& part : tensor.parts) {
    parts.push_back({{"file", part.file}, {"position", part.position}, {"offset", part.offset}, {"shape", part.shape}});
  }
  Json json = {{"dtype", tensor.dtype->name}, {"shape", tensor.shape}, {"parts", std::move(parts)}};
  if (tensor.was_on_accelerator) json["accelerator"] = true;
  return json;
}

StoredTensor tensor_of(const Json& json) {
  StoredTensor tensor{&dtype_named(json.at("dtype").get<std::string>()),
                      shape_of(json.at("shape")),
                      {},
                      json.value("accelerator", false)};
  for (const Json& part : array_of(json.at("parts"))) {
    const Shape shape = shape_of(part.at("shape"));
    tensor.parts.push_back({static_cast<std::size_t>(count_of(part.at("file"))),
                            static_cast<std::uint64_t>(count_of(part.at("position"))), shape_of(part.at("offset")),
                            shape, contiguous_strides(shape)});
  }
  return tensor;
}

}  // namespace

void append_fields(std::string& text, const Contents& contents) {
  // One entry at a time, since JSON values take ten times the memory of their text.
  const auto append_section = [&](std::string_view name, const auto& entries) {
    text += concat(",\"", name, "\":{");
    const char* separator = "";
    for (const auto& [key, entry] : entries)
      text += std::exchange(separator, ",") + Json(key).dump() + ':' + json_of(entry).dump();
    text += '}';
  };
  text += concat("\"absent\":", Json(contents.absent).dump(), ",\"aliases\":", Json(contents.aliases).dump());
  append_section("tensors", contents.tensors);
  append_section("values", contents.values);
}

bool add_entry(Contents& contents, std::string_view section, const std::string& key, const Json& value) {
  if (section == "tensors") {
    contents.tensors[key] = tensor_of(value);
  } else if (section == "values") {
    contents.values[key] = scalar_of(value);
  } else if (section == "aliases") {
    contents.aliases[key] = value.get<std::string>();
  } else if (section == "absent") {
    contents.absent.insert(value.get<std::string>());
  } else {
    return false;
  }
  return true;
}

std::string to_hex(std::uint64_t number) {
  std::string digits(16, '0');
  for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit, number /= 16) *digit = kDigits[number % 16];
  return digits;
}

std::uint64_t from_hex(std::string_view digits) {
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, 16);
  if (error != std::errc() || end != digits.data() + digits.size())
    malformed("it has text where hexadecimal digits belong");
  return number;
}

}  // namespace heddle::checkpoint
