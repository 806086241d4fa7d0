#pragma once

#include <heddle/checkpoint.h>

#include <map>
#include <string>

#include "checkpoint/local_shard.h"

namespace heddle::detail {

/// One walk over a program's state: to save it, to check that a file fits it, or to assign it from the file.
class Archive {
 public:
  enum class Mode : std::uint8_t { kSave, kCheck, kAssign };

  /// For a tensor that a load must make itself, if it was saved from an accelerator.
  c10::Device device = c10::kCPU;
  Mode mode = Mode::kSave;
  /// Frozen parameters are passed over.
  bool trainable_only = false;
  /// How the job divides its state, in words.
  std::string layout;
  /// For rank 0 to print.
  std::vector<std::string> warnings;
  /// What to do about a file that does not fit, if the walk knows better than to load less of it.
  std::string remedy;
  /// What each `PartialSum` is to be given, by key. The check puts in what was saved.
  std::map<std::string, double> partial_sums;

  /// Saves `value`, or replaces it by the saved one. With `shared`, the ranks that have the key agree on its value.
  virtual bool scalar(const std::string& key, checkpoint::Scalar& value, bool shared) = 0;
  /// Saves, checks or fills the parts. False if the tensor is missing or does not fit.
  virtual bool tensor(const std::string& key, const checkpoint::LocalShard& shard) = 0;
  /// Says that `key` is one more name of what `tensor` has been given as `first_key`.
  virtual void alias(const std::string& key, const std::string& first_key) = 0;
  /// Says that the file may have `key` or not.
  virtual void pass_over(const std::string& /*key*/) {}
  virtual void note_model(const std::string& /*key*/) {}
  virtual void note_misfit(const std::string& key, const std::string& difference) = 0;
  /// In the file, or saved so far.
  [[nodiscard]] virtual std::size_t key_count() const = 0;

  // A load's view of the file. While saving there is nothing in it.
  [[nodiscard]] virtual const checkpoint::StoredTensor* find_tensor(const std::string& /*key*/) const {
    return nullptr;
  }
  [[nodiscard]] virtual bool has_value(const std::string& /*key*/) const { return false; }
  /// Whether the check found this key, or one below it, missing or misshapen.
  [[nodiscard]] virtual bool has_misfit_under(const std::string& /*key*/) const { return false; }
  /// Whether the check found that different saved tensors would go into this memory.
  [[nodiscard]] virtual bool is_contested(const at::Tensor& /*tensor*/) const { return false; }

 protected:
  ~Archive() = default;
};

}  // namespace heddle::detail
