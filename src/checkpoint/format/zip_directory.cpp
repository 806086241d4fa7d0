#include "checkpoint/format/zip_directory.h"

#include <algorithm>
#include <optional>

// The numbers passed to number_at are the fields' offsets in PKWARE's specification of the format.
namespace heddle::checkpoint {
namespace {

constexpr std::string_view kRecordSignature = "PK\x03\x04";
constexpr std::string_view kEntrySignature = "PK\x01\x02";
constexpr std::string_view kEndSignature = "PK\x05\x06";
constexpr std::string_view kZip64EndSignature = "PK\x06\x06";
constexpr std::string_view kZip64LocatorSignature = "PK\x06\x07";

constexpr std::size_t kRecordHeaderBytes = 30;
constexpr std::size_t kEntryBytes = 46;
constexpr std::size_t kEndBytes = 22;
constexpr std::size_t kZip64EndBytes = 56;
constexpr std::size_t kZip64LocatorBytes = 20;
constexpr std::size_t kLongestComment = 0xffff;
/// In a field of 32 bits: the number is in the entry's zip64 extra field.
constexpr std::uint32_t kSeeZip64 = 0xffffffff;

[[noreturn]] void broken_zip() { malformed("it is not a whole zip archive, so it is cut short or damaged"); }

ByteRange range_within(const ByteSource& source, std::uint64_t start, std::uint64_t bytes) {
  if (start > source.size || bytes > source.size - start) broken_zip();
  return {start, start + bytes};
}

std::string read_header(const ByteSource& source, std::uint64_t start, std::size_t bytes, std::string_view signature) {
  std::string header = source.read(range_within(source, start, bytes).start, bytes);
  if (!header.starts_with(signature)) broken_zip();
  return header;
}

ByteRange find_directory(const ByteSource& source) {
  const auto bytes = std::min<std::uint64_t>(source.size, kZip64LocatorBytes + kEndBytes + kLongestComment);
  const std::string tail = source.read(source.size - bytes, bytes);
  const std::size_t end = bytes < kEndBytes ? std::string::npos : tail.rfind(kEndSignature, bytes - kEndBytes);
  if (end == std::string::npos) broken_zip();
  if (end < kZip64LocatorBytes || tail.substr(end - kZip64LocatorBytes, 4) != kZip64LocatorSignature) {
    return range_within(source, number_at<std::uint32_t>(tail, end + 16), number_at<std::uint32_t>(tail, end + 12));
  }
  const auto position = number_at<std::uint64_t>(tail, end - kZip64LocatorBytes + 8);
  const std::string zip64_end = read_header(source, position, kZip64EndBytes, kZip64EndSignature);
  return range_within(source, number_at<std::uint64_t>(zip64_end, 48), number_at<std::uint64_t>(zip64_end, 40));
}

/// Each extra field is an id, a length and that many bytes.
std::string_view zip64_field_in(std::string_view extras) {
  while (extras.size() >= 4) {
    const std::string_view field = extras.substr(4, number_at<std::uint16_t>(extras, 2));
    if (number_at<std::uint16_t>(extras) == 1) return field;
    extras.remove_prefix(4 + field.size());
  }
  return {};
}

}  // namespace

ZipDirectory::ZipDirectory(const ByteSource& source) : source_(source) {
  const ByteRange range = find_directory(source);
  if (range.size() > kMostHeaderBytes) {
    malformed("its zip directory has ", range.size(), " bytes, and the limit is ", kMostHeaderBytes);
  }
  const std::string directory = source.read(range.start, range.size());
  std::optional<std::string_view> folder;
  for (std::string_view rest = directory; !rest.empty();) {
    if (rest.size() < kEntryBytes || !rest.starts_with(kEntrySignature)) broken_zip();
    const std::size_t name_bytes = number_at<std::uint16_t>(rest, 28);
    const std::size_t extra_bytes = number_at<std::uint16_t>(rest, 30);
    const std::size_t entry_bytes = kEntryBytes + name_bytes + extra_bytes + number_at<std::uint16_t>(rest, 32);
    if (entry_bytes > rest.size()) broken_zip();

    std::string_view wide_numbers = zip64_field_in(rest.substr(kEntryBytes + name_bytes, extra_bytes));
    const auto next_number = [&](std::size_t offset) -> std::uint64_t {
      if (const auto number = number_at<std::uint32_t>(rest, offset); number != kSeeZip64) return number;
      const auto number = number_at<std::uint64_t>(wide_numbers);
      wide_numbers.remove_prefix(sizeof(number));
      return number;
    };
    const std::uint64_t bytes = next_number(24);
    next_number(20);  // the compressed size
    const Entry entry{.bytes = bytes,
                      .header_position = next_number(42),
                      .crc = number_at<std::uint32_t>(rest, 16),
                      .compressed = number_at<std::uint16_t>(rest, 10) != 0};

    const std::string_view name = rest.substr(kEntryBytes, name_bytes);
    if (!folder) folder = name.substr(0, name.find('/') + 1);
    if (name.starts_with(*folder)) entries_.emplace(name.substr(folder->size()), entry);
    rest.remove_prefix(entry_bytes);
  }
}

Record ZipDirectory::locate(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) malformed("it has no record \"", name, "\"");
  const Entry& entry = found->second;
  if (entry.compressed) {
    throw CheckpointError("it has been compressed since PyTorch wrote it. In Python, load it and save it again");
  }
  const std::string header = read_header(source_, entry.header_position, kRecordHeaderBytes, kRecordSignature);
  const std::uint64_t start = entry.header_position + kRecordHeaderBytes + number_at<std::uint16_t>(header, 26) +
                              number_at<std::uint16_t>(header, 28);
  return {range_within(source_, start, entry.bytes), entry.crc};
}

}  // namespace heddle::checkpoint
