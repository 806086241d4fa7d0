#include "checkpoint/format/legacy_file.h"

#include <algorithm>

#include "checkpoint/format/pickled_tensor.h"

namespace heddle::checkpoint {
namespace {

constexpr std::uint64_t kMostPreambleBytes = 4096;
constexpr std::int64_t kLegacyVersion = 1001;

/// Skips the magic number, the version and a description of the machine.
std::uint64_t end_of_preamble(const ByteSource& source) {
  const std::uint64_t limit = std::min(source.size, kMostPreambleBytes);
  const Pickle magic(source, {0, limit});
  const Pickle version(source, {magic.end(), limit});
  if (version.root().integer() != kLegacyVersion) malformed("it has an unknown version of torch.save's legacy format");
  return Pickle(source, {version.end(), limit}).end();
}

}  // namespace

bool LegacyFile::starts(std::string_view bytes) {
  // One number, as protocol 1 pickles it and as the later ones do. Those put up to 11 bytes before it.
  return bytes.starts_with("L119547037146038801333356L") ||
         (bytes.starts_with('\x80') && bytes.find("\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") <= 11);
}

LegacyFile::LegacyFile(const ByteSource& source) : pickle_(source, {end_of_preamble(source), source.size}) {
  // Only the references to a storage tell how wide its elements are, and so where the next one starts.
  std::map<std::string_view, std::size_t> widths;
  for (const PickleValue id : pickle_.persistent_ids()) {
    if (id[0].text() == "storage") widths.try_emplace(id[2].text(), element_bytes(id[1]));
  }
  // A key takes at most 28 bytes. The bound keeps this pickle's memory in proportion to the other's.
  const Pickle keys(source, {pickle_.end(), std::min(source.size, pickle_.end() + 1024 + (64 * widths.size()))});
  ByteRange rest{keys.end(), source.size};
  for (std::size_t index = 0; index < keys.root().size(); ++index) {
    const std::string_view key = keys.root()[index].text();
    const auto width = widths.extract(key);
    if (!width) malformed("it lists a storage that its pickle does not have, so it is damaged");
    if (rest.size() < sizeof(std::uint64_t)) malformed("it is cut short");
    const auto count = number_at<std::uint64_t>(source.read(rest.start, sizeof(std::uint64_t)));
    rest.start += sizeof(count);
    if (count > rest.size() / width.mapped()) malformed("it is cut short");
    const ByteRange range{rest.start, rest.start + (count * width.mapped())};
    storages_.emplace(key, range);
    rest.start = range.end;
  }
}

ByteRange LegacyFile::locate(const std::string& key) const {
  const auto found = storages_.find(key);
  if (found == storages_.end()) malformed("it has no storage \"", key, "\"");
  return found->second;
}

}  // namespace heddle::checkpoint
