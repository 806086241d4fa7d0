#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/share.h"
#include "comm/mesh.h"
#include "state/archive.h"

namespace heddle::checkpoint {

/// The `Archive` that collects a state for saving. It keeps views of the tensors, not copies.
class Snapshot final : public detail::Archive {
 public:
  bool scalar(const std::string& key, Scalar& value, bool shared) override;
  bool tensor(const std::string& key, const LocalShard& shard) override;
  void alias(const std::string& key, const std::string& first_key) override;
  void note_model(const std::string& key) override { models_.insert(key); }
  void note_misfit(const std::string& key, const std::string& difference) override;

  [[nodiscard]] std::size_t key_count() const override { return keys_.size(); }

  /// Each thing is written once, by one of the ranks that have it, unless it differs between them. Collective.
  [[nodiscard]] Share share_out(const Mesh& mesh, const Call& call) const;

  /// In the order of the walk.
  [[nodiscard]] const std::vector<std::pair<std::string, LocalShard>>& tensors() const { return tensors_; }
  [[nodiscard]] const std::map<std::string, std::string>& aliases() const { return plain_.aliases; }

 private:
  void claim(const std::string& key);
  [[nodiscard]] std::map<std::string, std::uint64_t> digests() const;

  std::set<std::string> keys_;
  std::set<std::string> shared_keys_;
  std::set<std::string> models_;
  Contents plain_;
  std::vector<std::pair<std::string, LocalShard>> tensors_;
};

}  // namespace heddle::checkpoint
