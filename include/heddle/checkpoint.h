#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace heddle {

struct SaveOptions {
  /// Returns once the state is copied. A failure is thrown by the next save, load or `finish_saving`, or fails the
  /// exit.
  bool background = false;
  /// Afterwards removes all but this many of the checkpoints beside it whose names differ only in the last number,
  /// and in one that is labelled "epoch".
  std::optional<int> keep_last = {};
  /// Off refuses to save a parameter that holds an infinity or a NaN.
  bool allow_non_finite = false;
  /// Leaves out the parameters that do not require a gradient, such as the base under an adapter.
  bool trainable_only = false;
};

struct LoadOptions {
  /// Off loads what fits, and returns the keys that do not instead of throwing.
  bool strict = true;
  /// Loads only the entries that the `State` names, and leaves random generators, the loss scale and the log alone.
  bool partial = false;
  /// Leaves frozen parameters as they are, whether or not the checkpoint has them.
  bool trainable_only = false;
};

struct SaveWeightsOptions {
  /// Leaves out the parameters that do not require a gradient.
  bool trainable_only = false;
  /// Turns a name in the model into the file's, or into "" to leave that tensor out.
  std::function<std::string(const std::string&)> rename = {};
};

struct WeightsOptions {
  /// Off loads what fits, and returns the keys that do not instead of throwing.
  bool strict = true;
  /// Turns a name in the file into the model's, or into "" to pass over that tensor.
  std::function<std::string(const std::string&)> rename = {};
  /// Picks the matrices that the file holds transposed, by their names in the model.
  std::function<bool(const std::string&)> transpose = {};
  /// Which model to take from a checkpoint that has several.
  std::string entry = {};
  /// Leaves frozen parameters as they are, whether or not the file has them.
  bool trainable_only = false;
};

/// What a load that was not strict left out.
struct Mismatches {
  /// In the program, but not in the file.
  std::vector<std::string> missing;
  /// In the file, but not in the program.
  std::vector<std::string> extra;
  /// In both, with shapes or types that differ. Each key is followed by a colon and the difference.
  std::vector<std::string> misshapen;

  [[nodiscard]] bool empty() const { return missing.empty() && extra.empty() && misshapen.empty(); }
};

}  // namespace heddle
