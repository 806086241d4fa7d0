#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "checkpoint/format/pack.h"
#include "checkpoint/source.h"

namespace heddle::checkpoint {

/// A checkpoint's packs in memory, for a load to look into by whole keys.
class LoadedPacks {
 public:
  LoadedPacks() = default;
  /// Reads the packs of those of the State's entries that `is_wanted` picks.
  LoadedPacks(Source& source, const std::function<bool(const std::string&)>& is_wanted);

  /// The number of records.
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::optional<PackRecord> find(std::string_view key) const;
  /// Describes the tensor as a manifest would, but without parts. The result lives as long as this.
  [[nodiscard]] const StoredTensor& form_of(const PackedTensor& tensor) const;

  /// False if no pack has the key.
  bool note_asked(std::string_view key);
  void list_unasked(std::vector<std::string>& keys) const;

 private:
  struct Pack {
    at::Tensor bytes;
    PackIndex index;
    std::vector<bool> asked;
  };

  std::map<std::string, Pack, std::less<>> by_prefix_;  // "x/" for the entry x
  std::size_t size_ = 0;
  mutable std::map<std::tuple<const Dtype*, Shape, bool>, StoredTensor> forms_;
};

/// Converts the dtype if need be.
void copy_from_pack(const PackedTensor& tensor, const Part& into);

}  // namespace heddle::checkpoint
