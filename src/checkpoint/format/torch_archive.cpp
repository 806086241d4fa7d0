#include "checkpoint/format/torch_archive.h"

#include <algorithm>
#include <utility>

namespace heddle::checkpoint {
namespace {

std::string first_bytes(const ByteSource& source, ByteRange range) {
  return source.read(range.start, std::min<std::uint64_t>(range.size(), 32));
}

}  // namespace

bool TorchArchive::starts(std::string_view bytes) {
  return bytes.starts_with("PK\x03\x04") || LegacyFile::starts(bytes);
}

TorchArchive::TorchArchive(ByteSource source) : source_(std::move(source)) {
  if (LegacyFile::starts(first_bytes(source_, {0, source_.size}))) {
    dicts_ = find_state_dicts(legacy_.emplace(source_).pickle());
    return;
  }
  const ZipDirectory& zip = zip_.emplace(source_);
  if (zip.contains("archive_format")) throw CheckpointError("it is a .pt2, which heddle::nn::ExportedModule reads");
  if (!zip.contains("data.pkl")) malformed("it is a zip archive, but has no data.pkl as one of torch.save does");
  if (zip.contains("byteorder") && first_bytes(source_, zip.locate("byteorder").range) != "little") {
    throw CheckpointError("it is big-endian. In Python, load it and save it again");
  }
  const Record pickle = zip.locate("data.pkl");
  require_intact(source_, pickle);
  dicts_ = find_state_dicts(zipped_pickle_.emplace(source_, pickle.range));
}

ChosenWeights TorchArchive::weights(const std::string& entry) const {
  return choose_weights(dicts_, entry, [&](const std::string& key) {
    return legacy_ ? Record{legacy_->locate(key)} : zip_->locate("data/" + key);
  });
}

}  // namespace heddle::checkpoint
