#pragma once

#include <string>
#include <vector>

#include "checkpoint/format/pickled_tensor.h"
#include "checkpoint/format/state_dict.h"

/// Which of a file's state dicts is the model. docs/weights.md states these rules.
namespace heddle::checkpoint {

struct ChosenWeights {
  StoredTensors tensors;
  /// For the user, if the file has other weights that could have been meant: which were taken, and which not.
  std::string choice = {};
  /// The first names of the entries among the tensors that are not tensors.
  std::vector<std::string> left_out = {};
};

/// Takes the state dict at the path `entry`, where "." is the root. Without an entry, throws unless one stands out.
ChosenWeights choose_weights(const StateDicts& dicts, const std::string& entry, const LocateStorage& locate);

/// Says which entry was taken, and which were not.
std::string choice_among(const std::string& taken, std::vector<std::string> others);

/// Asks the user to choose: `problem`, and then the first of `entries`.
[[noreturn]] void ask_for_entry(std::string_view problem, std::vector<std::string> entries);

}  // namespace heddle::checkpoint
