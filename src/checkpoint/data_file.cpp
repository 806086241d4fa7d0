#include "checkpoint/data_file.h"

#include <algorithm>
#include <functional>
#include <future>

#include "checkpoint/format/checksum.h"
#include "checkpoint/format/safetensors.h"

namespace heddle::checkpoint {
namespace {

// Each piece is checked and hashed while it is in the core's cache.
constexpr std::size_t kPieceBytes = std::size_t{512} << 10;

class ChecksummedFile {
 public:
  explicit ChecksummedFile(const fs::path& path) : file_(File::create(path)), record_{path.filename()} {}

  [[nodiscard]] std::uint64_t position() const { return record_.bytes; }

  /// `check` sees the bytes piece by piece. For many, it and the hash run on another thread while this one writes.
  void append(std::string_view bytes, const std::function<void(std::string_view)>& check) {
    auto examined = std::async(bytes.size() > kPieceBytes ? std::launch::async : std::launch::deferred, [&] {
      for (std::size_t start = 0; start < bytes.size(); start += kPieceBytes) {
        check(bytes.substr(start, kPieceBytes));
        hash(bytes.substr(start, kPieceBytes));
      }
    });
    file_.append(bytes);
    examined.get();
  }

  DataFile finish() {
    if (record_.bytes % kBlockBytes != 0) record_.checksums.push_back(checksum_.take());
    file_.flush_to_disk();
    return record_;
  }

 private:
  void hash(std::string_view bytes) {
    while (!bytes.empty()) {
      const std::string_view piece = bytes.substr(0, kBlockBytes - (record_.bytes % kBlockBytes));
      bytes.remove_prefix(piece.size());
      checksum_.add(piece);
      record_.bytes += piece.size();
      if (record_.bytes % kBlockBytes == 0) record_.checksums.push_back(checksum_.take());
    }
  }

  File file_;
  DataFile record_;
  Checksum checksum_;
};

void append_values(ChecksummedFile& file, const Share::Tensor& tensor, const Part& part, bool allow_non_finite) {
  const at::Tensor values = packed(part.values);
  file.append(bytes_of(values), [&](std::string_view piece) {
    if (!allow_non_finite && !passes_check(piece, tensor.shard.dtype, tensor.shard.value_check)) {
      throw CheckpointError(concat("\"", tensor.key, "\" holds an infinity or a NaN, so nothing was saved and no ",
                                   "checkpoint was replaced. To save it anyway, pass {.allow_non_finite = true}."));
    }
  });
}

}  // namespace

Manifest write_data_file(const fs::path& path, const Share& share, bool allow_non_finite) {
  std::vector<const Share::Tensor*> tensors;
  tensors.reserve(share.tensors.size());
  for (const Share::Tensor& tensor : share.tensors) tensors.push_back(&tensor);
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const auto* tensor) { return c10::elementSize(tensor->shard.dtype); });

  std::vector<TensorHeading> headings;
  for (const Share::Tensor* tensor : tensors) {
    for (const Part& part : tensor->shard.parts) {
      const bool is_whole = part.values.sizes() == c10::IntArrayRef(tensor->shard.shape);
      headings.push_back({is_whole ? tensor->key : concat(tensor->key, '@', join(part.offset, ",")),
                          dtype_of(tensor->shard.dtype), part.values.sizes().vec()});
    }
  }

  Manifest manifest = share.manifest;
  ChecksummedFile file(path);
  file.append(safetensors_prefix(headings), [](std::string_view /*piece*/) {});
  for (const Share::Tensor* tensor : tensors) {
    StoredTensor stored{dtype_of(tensor->shard.dtype), tensor->shard.shape, {}, tensor->was_on_accelerator};
    for (const Part& part : tensor->shard.parts) {
      stored.parts.push_back({0, file.position(), part.offset, part.values.sizes().vec(), {}});
      append_values(file, *tensor, part, allow_non_finite);
    }
    (tensor->is_own ? manifest.by_rank[share.rank] : manifest.common).tensors[tensor->key] = std::move(stored);
  }
  manifest.files.push_back(file.finish());
  return manifest;
}

}  // namespace heddle::checkpoint
