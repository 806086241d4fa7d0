#pragma once

#include <map>
#include <set>
#include <string>

#include "checkpoint/source.h"
#include "device/address.h"
#include "state/archive.h"
#include "state/loaded_packs.h"

namespace heddle::checkpoint {

/// The `Archive` that loads. The state is walked twice: in `kCheck`, the initial mode, and then in `kAssign`.
class Restore final : public detail::Archive {
 public:
  explicit Restore(Source source) : source_(std::move(source)) { mode = Mode::kCheck; }

  /// Reads the packs of those of the State's entries that `is_wanted` picks, from the checkpoint at `path`.
  void read_packs(const fs::path& path, const std::function<bool(const std::string&)>& is_wanted) {
    packs_ = naming(path, [&] { return LoadedPacks(source_, is_wanted); });
  }

  bool scalar(const std::string& key, Scalar& value, bool shared) override;
  bool tensor(const std::string& key, const LocalShard& shard) override;
  void alias(const std::string& key, const std::string& first_key) override;
  void pass_over(const std::string& key) override { note_asked(key); }
  void note_misfit(const std::string& key, const std::string& difference) override;

  [[nodiscard]] const StoredTensor* find_tensor(const std::string& key) const override;
  [[nodiscard]] bool has_value(const std::string& key) const override;
  [[nodiscard]] std::size_t key_count() const override {
    return source_.contents.tensors.size() + source_.contents.values.size() + packs_.size();
  }
  [[nodiscard]] bool has_misfit_under(const std::string& key) const override;
  [[nodiscard]] bool is_contested(const at::Tensor& tensor) const override;

  /// After the check. A key that it did not ask for is extra if `counts` says so.
  [[nodiscard]] Mismatches mismatches(const std::function<bool(const std::string&)>& counts) const;

 private:
  /// Notes that the walk asked for `key`, and what is wrong if the file does not have it as the kind asked for.
  bool ask(const std::string& key, bool found);

  void note_asked(const std::string& key);

  Source source_;
  LoadedPacks packs_;
  std::set<std::string> asked_;
  std::set<std::string> misfits_;
  Mismatches noted_;
  std::map<DeviceAddress, std::set<std::pair<std::size_t, std::uint64_t>>> origins_;  // of what goes to an address
};

/// Throws a `CheckpointError` that lists the keys, unless there are none.
void require_no_mismatches(const Mismatches& mismatches, const fs::path& path, const std::string& remedy);

}  // namespace heddle::checkpoint
