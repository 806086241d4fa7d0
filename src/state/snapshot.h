#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/share.h"
#include "comm/mesh.h"
#include "state/archive.h"

namespace heddle::checkpoint {

/// The `Archive` that collects a state for saving. It keeps views of the tensors, not copies. Only where
/// there are thousands of small things does it copy them, into a pack for each of the State's entries.
class Snapshot final : public detail::Archive {
 public:
  bool scalar(const std::string& key, Scalar& value, bool shared) override;
  bool tensor(const std::string& key, const LocalShard& shard) override;
  void alias(const std::string& key, const std::string& first_key) override;
  void note_model(const std::string& key) override { models_.insert(key); }
  void note_misfit(const std::string& key, const std::string& difference) override;

  [[nodiscard]] std::size_t key_count() const override { return keys_.size() + packed_count_; }

  /// Makes a tensor of the pack that is being filled. Must follow the walk over the program's State.
  void close_pack();

  /// Each thing is written once, by one of the ranks that have it, unless it differs between them. Collective.
  [[nodiscard]] Share share_out(const Mesh& mesh, const Call& call) const;

  /// In the order of the walk.
  [[nodiscard]] const std::vector<std::pair<std::string, LocalShard>>& tensors() const { return tensors_; }
  [[nodiscard]] const std::map<std::string, std::string>& aliases() const { return plain_.aliases; }

 private:
  void claim(const std::string& key);
  /// Counts one more thing that a pack could hold. Returns its key there, if it is one too many to list.
  std::optional<std::string_view> key_in_pack(const std::string& key);
  /// False if it is to be listed in the manifest.
  bool pack(const std::string& key, const Scalar& value);
  bool pack(const std::string& key, const LocalShard& shard);
  [[nodiscard]] std::map<std::string, std::uint64_t> digests() const;

  std::set<std::string> keys_;
  std::set<std::string> shared_keys_;
  std::set<std::string> models_;
  Contents plain_;
  std::vector<std::pair<std::string, LocalShard>> tensors_;

  std::string entry_;  // of the State, which the walk is in
  std::string pack_;
  std::size_t packable_in_entry_ = 0;
  std::size_t packable_in_all_ = 0;
  std::size_t packed_count_ = 0;
};

}  // namespace heddle::checkpoint
