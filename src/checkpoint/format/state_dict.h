#pragma once

#include <string>
#include <utility>
#include <vector>

#include "checkpoint/format/pickle.h"

/// Finds what could be a model's weights in the pickle of a `torch.save` file.
namespace heddle::checkpoint {

/// A dict that holds named tensors, or the tensors of a pickled module under the names of its `state_dict()`.
struct StateDict {
  enum class Form : std::uint8_t { kDict, kPythonModule, kScriptModule };

  /// The keys that lead to it, joined by '/'. Empty for the pickle's root.
  std::string path;
  Form form = Form::kDict;
  /// It is inside a list or an object, or under a key that is not a string.
  bool is_buried = false;
  bool is_optimizer_state = false;

  std::vector<std::pair<std::string, PickleValue>> tensors = {};
  /// How many entries it has beside the tensors, and the first few of their names.
  std::size_t other_count = 0;
  std::vector<std::string> other_names = {};
  bool holds_object = false;
};

/// A container or an object directly inside the root.
struct TopLevelEntry {
  std::string_view key;
  /// It is a list or an object with tensors somewhere inside.
  bool hides_tensors;
  /// It is an object or directly holds one, which might be an array of another library.
  bool has_objects;
};

struct StateDicts {
  std::vector<StateDict> all;
  std::vector<TopLevelEntry> top_level;
};

StateDicts find_state_dicts(const Pickle& pickle);

/// Whether the pickle is one model's weights and nothing else of worth, so that new weights may replace its file.
bool is_only_weights(const StateDicts& dicts);

}  // namespace heddle::checkpoint
