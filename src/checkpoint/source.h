#pragma once

#include <map>
#include <vector>

#include "checkpoint/file.h"
#include "checkpoint/local_shard.h"

namespace heddle::checkpoint {

/// Files to take tensors from, whatever their format. A file stays open from its first use.
class Source {
 public:
  Source(Contents what, std::vector<fs::path> paths, File::Links links)
      : contents(std::move(what)), paths_(std::move(paths)), links_(links) {}

  /// Opens the files that `read` will need, so that it can fail only if the disk does.
  void prepare(const StoredTensor& tensor, const Part& into);
  /// Reads only what overlaps `into`, and converts it through a buffer of bounded size.
  void read(const StoredTensor& tensor, const Part& into);
  [[nodiscard]] at::Tensor read_whole(const StoredTensor& tensor);

  Contents contents;

 private:
  const File& file(std::size_t index);

  std::vector<fs::path> paths_;
  File::Links links_;
  std::map<std::size_t, File> open_;
};

}  // namespace heddle::checkpoint
