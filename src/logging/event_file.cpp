#include "logging/event_file.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <limits>

#include "logging/protobuf.h"

namespace heddle::events {
namespace {

using protobuf::field;

// The numbers of the fields, by message.
enum EventField : std::uint8_t { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5 };
enum Summary : std::uint8_t { kValue = 1 };
enum SummaryValue : std::uint8_t { kTag = 1, kSimpleValue = 2, kMetadata = 9 };
enum SummaryMetadata : std::uint8_t { kPluginData = 1 };
enum PluginData : std::uint8_t { kPluginName = 1, kContent = 2 };
enum HParamsPluginData : std::uint8_t { kSessionStartInfo = 3 };
enum SessionStartInfo : std::uint8_t { kHparams = 1 };
enum MapEntry : std::uint8_t { kKey = 1, kMapped = 2 };
enum Value : std::uint8_t { kNumber = 2, kText = 3, kFlag = 4 };

constexpr std::size_t kHeaderBytes = 12;
constexpr std::size_t kChecksumBytes = 4;

/// CRC-32C, masked as TFRecord has it.
std::string checksum_of(std::string_view bytes) {
  static constexpr auto kTable = [] {
    std::array<std::uint32_t, 256> table{};
    for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
      table[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) table[byte] = (table[byte] >> 1) ^ ((table[byte] & 1) * 0x82F63B78U);
    }
    return table;
  }();
  std::uint32_t crc = ~0U;
  for (const char byte : bytes) crc = (crc >> 8) ^ kTable[(crc ^ static_cast<std::uint8_t>(byte)) & 0xFF];
  return protobuf::little_endian(std::rotr(~crc, 15) + 0xA282EAD8U);
}

std::string_view summary_tag_in(std::string_view event) {
  return protobuf::find(protobuf::find(protobuf::find(event, kSummary), kValue), kTag);
}

std::string framed(std::string_view event) {
  const std::string length = protobuf::little_endian<std::uint64_t>(event.size());
  return length + checksum_of(length) + std::string(event) + checksum_of(event);
}

std::string record_of(const std::string& fields) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  return framed(field(kWallTime, now.count()) + fields);
}

std::string value_of(bool flag) { return field(kFlag, std::int64_t{flag}); }
std::string value_of(double number) { return field(kNumber, number); }
std::string value_of(std::int64_t number) { return value_of(static_cast<double>(number)); }
std::string value_of(const std::string& text) { return field(kText, text); }

}  // namespace

std::string version_record() { return record_of(field(kFileVersion, "brain.Event:2")); }

std::string scalar_record(const std::string& tag, double value, std::int64_t step) {
  if (std::abs(value) > std::numeric_limits<float>::max()) value *= INFINITY;
  const std::string summary = field(kValue, field(kTag, tag) + field(kSimpleValue, static_cast<float>(value)));
  return record_of(field(kStep, step) + field(kSummary, summary));
}

std::string hyperparams_record(const std::map<std::string, Hyperparam>& values) {
  std::string session;
  for (const auto& [name, setting] : values) {
    const std::string value = std::visit([](const auto& each) { return value_of(each); }, setting.value);
    session += field(kHparams, field(kKey, name) + field(kMapped, value));
  }
  const std::string plugin = field(kPluginName, "hparams") + field(kContent, field(kSessionStartInfo, session));
  const std::string value = field(kTag, kHyperparamsTag) + field(kMetadata, field(kPluginData, plugin));
  return record_of(field(kSummary, field(kValue, value)));
}

std::optional<std::uint64_t> bytes_of_first_record(std::string_view file) {
  constexpr std::size_t kLengthBytes = kHeaderBytes - kChecksumBytes;
  if (file.size() < kHeaderBytes) return kHeaderBytes;
  if (file.substr(kLengthBytes, kChecksumBytes) != checksum_of(file.substr(0, kLengthBytes))) return std::nullopt;
  std::uint64_t length = 0;
  for (std::size_t i = kLengthBytes; i-- > 0;) length = (length << 8) | static_cast<std::uint8_t>(file[i]);
  return std::min(length, std::uint64_t{1} << 62) + kHeaderBytes + kChecksumBytes;
}

std::vector<Record> records_in(std::string_view file) {
  std::vector<Record> records;
  while (true) {
    const auto size = bytes_of_first_record(file);
    if (!size || *size > file.size()) return records;
    const std::string_view event = file.substr(kHeaderBytes, *size - kHeaderBytes - kChecksumBytes);
    if (file.substr(*size - kChecksumBytes, kChecksumBytes) != checksum_of(event)) return records;
    std::string_view step = protobuf::find(event, kStep);
    records.push_back(
        {file.substr(0, *size), summary_tag_in(event), static_cast<std::int64_t>(protobuf::take_varint(step))});
    file.remove_prefix(*size);
  }
}

}  // namespace heddle::events
