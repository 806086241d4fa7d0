#include "checkpoint/format/weights_choice.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/lower_case.h"

namespace heddle::checkpoint {
namespace {

/// How strongly a state dict claims to be the model, strongest first.
enum class Claim : std::uint8_t {
  kCalledModel,
  kCalledStateDict,
  kConventionalName,
  kConventionalModule,  // beside a state dict, a pickled module is often only the untrained architecture
  kModelLike,
  kLoose,      // tensors among other things, such as a dataset's mean; or a model inside a list or an object
  kOtherData,  // tensors without a weight's name, inside a list or an object, or under a name such as "metrics"
  kNoWeights,  // only scalars and integers, such as a loss or a generator's state
  kNone        // an optimizer's state, or a running average of weights that the file has too
};

using Names = std::set<std::string_view>;

constexpr std::array<std::string_view, 8> kModelKeys = {
    "model", "state_dict", "model_state_dict", "model_state", "model_weights", "module", "net", "network"};
constexpr std::array<std::string_view, 6> kAverageWords = {"ema", "swa", "avg", "average", "averaged", "shadow"};
constexpr std::array<std::string_view, 6> kReportWords = {"metrics", "stats", "history", "meta", "config", "hparams"};

bool is_model_key(std::string_view key) { return std::ranges::count(kModelKeys, in_lower_case(std::string(key))) > 0; }

/// Such as "model" or "model/state_dict".
bool is_conventional(std::string_view path) {
  const std::size_t slash = path.find('/');
  return is_model_key(path.substr(0, slash)) &&
         (slash == std::string_view::npos || is_model_key(path.substr(slash + 1)));
}

bool is_called_average(const StateDict& dict) {
  const std::string path = in_lower_case(dict.path);
  for (std::size_t start = 0; start < path.size();) {
    const std::size_t end = std::min(path.find_first_not_of("abcdefghijklmnopqrstuvwxyz", start), path.size());
    if (std::ranges::count(kAverageWords, std::string_view(path).substr(start, end - start)) > 0) return true;
    start = end + 1;
  }
  return false;
}

/// By its last word: "train_metrics" is one, and "meta_learner" is not.
bool is_called_report(const StateDict& dict) {
  const std::string path = in_lower_case(dict.path);
  const std::string last_word = path.substr(path.find_last_not_of("abcdefghijklmnopqrstuvwxyz") + 1);
  return std::ranges::count(kReportWords, last_word) > 0;
}

bool is_named_like_a_weight(std::string_view name) {
  return name.find('.') != std::string_view::npos || name == "weight" || name == "bias" || name.starts_with("weight_");
}

/// Judges each state dict by its own names and tensors, and by the names in the others.
class Judge {
 public:
  explicit Judge(const std::vector<StateDict>& dicts) {
    for (const StateDict& dict : dicts) {
      if (dict.is_optimizer_state) continue;
      const bool is_average = is_called_average(dict);
      for (const auto& [name, value] : dict.tensors) {
        if (!outline_of(value).has_dimensions) continue;
        if (!is_average) outside_averages_.insert(name);
        if (dict.other_count == 0) in_pure_dicts_.insert(name);
      }
    }
  }

  [[nodiscard]] Claim claim_of(const StateDict& dict) const {
    if (dict.is_optimizer_state || is_average_of_another(dict)) return Claim::kNone;
    const bool is_module = dict.form != StateDict::Form::kDict;
    const bool is_pure = dict.other_count == 0;
    bool has_weights = is_module;
    bool has_weight_names = is_module;
    bool has_twin = false;
    for (const auto& [name, value] : dict.tensors) {
      const TensorOutline outline = outline_of(value);
      const bool is_other_array = !is_tensor(value) && name.find('.') != std::string::npos;  // such as NumPy's
      if (!outline.has_dimensions && !is_other_array) continue;
      has_weight_names |= is_named_like_a_weight(name);
      has_weights |= outline.is_floating || has_weight_names;
      has_twin |= in_pure_dicts_.contains(name);
    }
    const bool is_model_like = is_pure || has_weight_names || has_twin;

    if (is_model_like && !is_module && !dict.is_buried) {
      if (dict.path == "model") return Claim::kCalledModel;
      if (dict.path == "state_dict") return Claim::kCalledStateDict;
    }
    if (!has_weights) return Claim::kNoWeights;
    if (is_conventional(dict.path) && (!dict.is_buried || has_weight_names)) {
      if (is_module) return Claim::kConventionalModule;
      return is_model_like ? Claim::kConventionalName : Claim::kModelLike;
    }
    if (!has_weight_names && (dict.is_buried || is_called_report(dict))) return Claim::kOtherData;
    if (dict.is_buried) return Claim::kLoose;
    return is_model_like ? Claim::kModelLike : Claim::kLoose;
  }

 private:
  [[nodiscard]] bool is_average_of_another(const StateDict& dict) const {
    if (!is_called_average(dict)) return false;
    const std::size_t shared = std::ranges::count_if(dict.tensors, [&](const auto& tensor) {
      const std::string_view name = tensor.first;
      // The class that averages often holds its copy as "module".
      return outside_averages_.contains(name) || outside_averages_.contains(name.substr(name.find('.') + 1));
    });
    return 2 * shared >= dict.tensors.size();
  }

  Names outside_averages_;
  Names in_pure_dicts_;
};

std::string entry_of(const StateDict& dict) { return dict.path.empty() ? "." : dict.path; }

std::string quoted_entries(std::vector<std::string> entries) {
  constexpr std::size_t kMostListed = 20;
  std::ranges::sort(entries);
  entries.erase(std::ranges::unique(entries).begin(), entries.end());
  const bool has_top_level = std::ranges::count(entries, ".") > 0;
  for (std::string& entry : entries) entry = concat('"', entry, '"');
  return join_first(entries, kMostListed) + (has_top_level ? " (\".\" is the top level)" : "");
}

/// The entries worth showing. An optimizer has one for each parameter.
std::vector<std::string> entries_of(const std::vector<StateDict>& dicts) {
  std::vector<std::string> entries;
  for (const StateDict& dict : dicts) {
    if (!dict.is_optimizer_state) entries.push_back(entry_of(dict));
  }
  if (entries.empty()) {
    throw CheckpointError(concat(dicts.empty() ? "it holds no named tensors" : "it holds only an optimizer's state",
                                 ", so no model. In Python, save model.state_dict()"));
  }
  return entries;
}

/// The file may keep its model in a form that Heddle cannot read. Returns such entries, or throws if `chosen` is more
/// likely to be something else.
std::vector<std::string> unread_models(const StateDicts& dicts, const StateDict& chosen, Claim claim) {
  std::vector<std::string> keys;
  if (is_model_key(std::string_view(chosen.path).substr(0, chosen.path.find('/')))) return keys;
  const bool is_doubtful = is_called_average(chosen) || claim > Claim::kModelLike;
  for (const TopLevelEntry& entry : dicts.top_level) {
    if (!(entry.hides_tensors || entry.has_objects) || !is_model_key(entry.key)) continue;
    if (is_doubtful) {
      ask_for_entry(concat("its \"", entry.key, "\" is not a state dict"), entries_of(dicts.all));
    }
    keys.emplace_back(entry.key);
  }
  return keys;
}

/// A few tensors among other things, such as a loss's weights, are no match for a file's only dict of nothing else.
void demote_small_rivals(const std::vector<StateDict>& dicts, std::vector<Claim>& claims) {
  std::vector<const StateDict*> pure;
  for (std::size_t index = 0; index < dicts.size(); ++index) {
    if (claims[index] == Claim::kModelLike && dicts[index].other_count == 0) pure.push_back(&dicts[index]);
  }
  if (pure.size() != 1) return;
  for (std::size_t index = 0; index < dicts.size(); ++index) {
    if (claims[index] == Claim::kModelLike && 2 * dicts[index].tensors.size() <= pure[0]->tensors.size())
      claims[index] = Claim::kLoose;
  }
}

const StateDict& strongest_claim(const StateDicts& dicts, std::string& choice) {
  const std::vector<std::string> entries = entries_of(dicts.all);
  const Judge judge(dicts.all);
  std::vector<Claim> claims(dicts.all.size());
  std::ranges::transform(dicts.all, claims.begin(), [&](const StateDict& dict) { return judge.claim_of(dict); });
  demote_small_rivals(dicts.all, claims);
  const auto best = std::ranges::min_element(claims);
  if (*best == Claim::kNone || std::ranges::count(claims, *best) > 1) ask_for_entry("it holds several models", entries);
  const StateDict& chosen = dicts.all[best - claims.begin()];

  std::vector<std::string> rivals = unread_models(dicts, chosen, *best);
  for (std::size_t index = 0; index < claims.size(); ++index) {
    const StateDict& dict = dicts.all[index];
    const bool has_weights = claims[index] <= Claim::kLoose || claims[index] == Claim::kNone ||
                             (claims[index] == Claim::kOtherData && *best == Claim::kLoose);
    if (&dict != &chosen && has_weights && !dict.is_optimizer_state) rivals.push_back(entry_of(dict));
  }
  if (!rivals.empty()) {
    choice = choice_among(entry_of(chosen), std::move(rivals));
  } else if (is_called_average(chosen)) {
    choice = concat("took the entry \"", entry_of(chosen), "\", as there are no weights but this average");
  }
  return chosen;
}

const StateDict& dict_at(const std::vector<StateDict>& dicts, const std::string& entry) {
  const auto found = std::ranges::find(dicts, entry, entry_of);
  if (found == dicts.end()) ask_for_entry(concat("it has no model \"", entry, "\""), entries_of(dicts));
  return *found;
}

}  // namespace

void ask_for_entry(std::string_view problem, std::vector<std::string> entries) {
  throw CheckpointError(concat(problem, ". Name one of these as the entry: ", quoted_entries(std::move(entries))));
}

std::string choice_among(const std::string& taken, std::vector<std::string> others) {
  return concat("took ", taken == "." ? "the top level" : concat("the entry \"", taken, '"'), ", and not ",
                quoted_entries(std::move(others)));
}

ChosenWeights choose_weights(const StateDicts& dicts, const std::string& entry, const LocateStorage& locate) {
  ChosenWeights weights;
  const StateDict& dict = entry.empty() ? strongest_claim(dicts, weights.choice) : dict_at(dicts.all, entry);
  for (const auto& [name, value] : dict.tensors) weights.tensors[name] = tensor_of(name, value, locate);
  weights.left_out = dict.other_names;
  if (!dict.other_names.empty() && dict.other_count > dict.other_names.size()) weights.left_out.emplace_back("...");
  return weights;
}

}  // namespace heddle::checkpoint
