#include "logging/event_file.h"

#include <heddle/error.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <limits>

#include "compat/png.h"
#include "logging/protobuf.h"

namespace heddle::events {
namespace {

using protobuf::field;

// The numbers of the fields, by message.
enum EventField : std::uint8_t { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5 };
enum Summary : std::uint8_t { kValue = 1 };
enum SummaryValue : std::uint8_t { kTag = 1, kSimpleValue = 2, kImage = 4, kHistogram = 5, kTensor = 8, kMetadata = 9 };
enum ImageField : std::uint8_t { kHeight = 1, kWidth = 2, kColorspace = 3, kEncodedImage = 4 };
enum HistogramField : std::uint8_t { kMin = 1, kMax, kNum, kSum, kSumSquares, kBucketLimit, kBucket };
enum TensorField : std::uint8_t { kDtype = 1, kShape = 2, kStringValue = 8 };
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
std::string value_of(const std::string& text) { return field(kText, as_utf8(text)); }

std::string summary_record(const std::string& tag, const std::string& fields, std::int64_t step) {
  return record_of(field(kStep, step) + field(kSummary, field(kValue, field(kTag, tag) + fields)));
}

std::string fields_of(const Media::Image& image) {
  const at::Tensor& pixels = image.pixels;
  if (!pixels.defined() || !pixels.is_cpu() || pixels.scalar_type() != at::kByte || pixels.dim() != 3 ||
      pixels.numel() == 0 || pixels.size(2) > 4 || std::max(pixels.size(0), pixels.size(1)) > kLongestPngSide) {
    throw UsageError("[log_media] An image's pixels must be bytes on the CPU, shaped [H, W, C]. Use fabric.log_image.");
  }
  return field(kImage, field(kHeight, pixels.size(0)) + field(kWidth, pixels.size(1)) +
                           field(kColorspace, pixels.size(2)) + field(kEncodedImage, encode_png(pixels.contiguous())));
}

std::string fields_of(const Media::Histogram& histogram) {
  const auto packed = [](double number) { return protobuf::little_endian(std::bit_cast<std::uint64_t>(number)); };
  const auto bins = static_cast<double>(histogram.counts.size());
  std::string limits;
  std::string counts;
  double total = 0;
  for (std::size_t bin = 0; bin < histogram.counts.size(); ++bin) {
    limits += packed(std::lerp(histogram.min, histogram.max, static_cast<double>(bin + 1) / bins));
    counts += packed(static_cast<double>(histogram.counts[bin]));
    total += static_cast<double>(histogram.counts[bin]);
  }
  return field(kHistogram, field(kMin, histogram.min) + field(kMax, histogram.max) + field(kNum, total) +
                               field(kSum, histogram.sum) + field(kSumSquares, histogram.sum_of_squares) +
                               field(kBucketLimit, limits) + field(kBucket, counts));
}

/// TensorBoard renders text as Markdown. It stays as it is in a block of code, whose fence the text cannot close.
std::string fields_of(const std::string& text) {
  constexpr std::int64_t kStringDtype = 7;
  std::size_t longest = 2;
  std::size_t run = 0;
  for (const char character : text) {
    run = character == '`' ? run + 1 : 0;
    longest = std::max(longest, run);
  }
  const std::string fence(longest + 1, '`');
  const std::string block = fence + '\n' + as_utf8(text) + '\n' + fence;
  return field(kTensor, field(kDtype, kStringDtype) + field(kShape, "") + field(kStringValue, block)) +
         field(kMetadata, field(kPluginData, field(kPluginName, "text")));
}

/// Of the character that `bytes` start with; 0 if they start with none, or with a NUL, which TensorBoard drops.
std::size_t utf8_length(std::string_view bytes) {
  const auto first = static_cast<std::uint8_t>(bytes[0]);
  if (first < 0x80) return first != 0 ? 1 : 0;
  const auto length = static_cast<std::size_t>(std::countl_one(first));
  if (length < 2 || length > 4 || length > bytes.size()) return 0;
  std::uint32_t code = first & (0x7FU >> length);
  for (const char next : bytes.substr(1, length - 1)) {
    if ((next & 0xC0) != 0x80) return 0;
    code = (code << 6) | (next & 0x3F);
  }
  constexpr std::array<std::uint32_t, 3> kLeast = {0x80, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xD800 && code < 0xE000;
  return code >= kLeast[length - 2] && code <= 0x10FFFF && !is_surrogate ? length : 0;
}

}  // namespace

std::string as_utf8(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  while (!bytes.empty()) {
    const std::size_t length = utf8_length(bytes);
    const auto first = static_cast<std::uint8_t>(bytes[0]);
    text += bytes.substr(0, length);
    if (length == 0) text += {'\\', 'x', kDigits[first / 16], kDigits[first % 16]};
    bytes.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return text;
}

std::string version_record() { return record_of(field(kFileVersion, "brain.Event:2")); }

std::string scalar_record(const std::string& tag, double value, std::int64_t step) {
  if (std::abs(value) > std::numeric_limits<float>::max()) value *= INFINITY;
  return summary_record(tag, field(kSimpleValue, static_cast<float>(value)), step);
}

std::string media_record(const std::string& tag, const Media& media, std::int64_t step) {
  return summary_record(tag, std::visit([](const auto& each) { return fields_of(each); }, media.value), step);
}

std::string hyperparams_record(const std::map<std::string, Hyperparam>& values) {
  std::string session;
  for (const auto& [name, setting] : values) {
    const std::string value = std::visit([](const auto& each) { return value_of(each); }, setting.value);
    session += field(kHparams, field(kKey, as_utf8(name)) + field(kMapped, value));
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
