#pragma once

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "checkpoint/file.h"
#include "checkpoint/format/byte_source.h"
#include "checkpoint/local_shard.h"

namespace heddle::checkpoint {

/// `file` must outlive the result.
ByteSource byte_source_of(const File& file);

/// Files to take tensors from, whatever their format. A file stays open from its first use.
class Source {
 public:
  Source(Contents what, std::vector<fs::path> paths, File::Links links)
      : contents(std::move(what)), paths_(std::move(paths)), links_(links) {}

  /// Opens the files that `read` will need and checks the CRC, so that `read` can fail only if the disk does.
  void prepare(const StoredTensor& tensor, const Part& into);
  /// Reads only what overlaps `into`, and converts it through a buffer of bounded size.
  void read(const StoredTensor& tensor, const Part& into);
  [[nodiscard]] at::Tensor read_whole(const StoredTensor& tensor);
  /// Throws `Damaged` if the tensor's storage does not match its CRC. Returns false if it has none.
  bool check_crc(const StoredTensor& tensor);

  Contents contents;

 private:
  const File& file(std::size_t index);

  std::vector<fs::path> paths_;
  File::Links links_;
  std::map<std::size_t, File> open_;
  /// By file and position. Many tensors may be views of one storage.
  std::set<std::pair<std::size_t, std::uint64_t>> intact_storages_;
};

}  // namespace heddle::checkpoint
