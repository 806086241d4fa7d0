#include "checkpoint/format/state_dict.h"

#include <optional>
#include <set>

#include "checkpoint/format/pickled_tensor.h"

namespace heddle::checkpoint {
namespace {

using Kind = PickleValue::Kind;
using Form = StateDict::Form;

constexpr std::size_t kMostOtherNames = 8;

bool has_parts(PickleValue value) {
  return value.is(Kind::kDict) || value.is(Kind::kSequence) || value.is(Kind::kObject);
}

/// LibTorch's `pickle_save` wraps each container in a call that gives it a type.
PickleValue untagged(PickleValue value) {
  return value.callee() == "torch.jit._pickle.restore_type_tag" ? value.arguments()[0] : value;
}

/// Something else where a weight belongs, such as a NumPy array. To pass over it would leave a hole in the model.
bool stands_for_weight(std::string_view name, PickleValue value) {
  const auto ends_in = [&](std::string_view dotted) { return name.ends_with(dotted) || name == dotted.substr(1); };
  if (ends_in("._packed_params")) return value.is(Kind::kSequence) || value.is(Kind::kObject);
  return (ends_in(".weight") || ends_in(".bias")) && value.is(Kind::kObject);
}

/// TorchScript's classes are in this module. LibTorch's `torch::save` writes them too.
bool is_script_object(PickleValue value) {
  return value.callee().starts_with("__torch__.") && value.state().is(Kind::kDict);
}

class Search {
 public:
  explicit Search(const Pickle& pickle)
      : marks_(pickle.node_count(), Mark::kUnseen), steps_left_((4 * pickle.item_count()) + (1 << 20)) {}

  StateDicts run(PickleValue root) && {
    visit(root, {});
    return std::move(found_);
  }

 private:
  enum class Mark : std::uint8_t { kUnseen, kOpen, kHoldsTensors, kHoldsNone };

  struct Place {
    std::size_t depth = 0;
    bool is_buried = false;
    bool is_optimizer_state = false;
  };

  /// Returns whether there is a tensor anywhere inside.
  bool visit(PickleValue value, Place place) {
    value = untagged(value);
    if (!has_parts(value) || place.depth > kMostNesting) return false;
    if (is_tensor(value)) return true;
    // A dict under two keys is listed under both. Objects may refer to each other in all directions, so once will do.
    Mark& mark = marks_[value.id()];
    if (mark == Mark::kOpen || mark == Mark::kHoldsNone) return false;
    if (mark == Mark::kHoldsTensors && place.is_buried) return true;
    mark = Mark::kOpen;
    ++place.depth;
    const bool holds_tensors = value.is(Kind::kDict)       ? visit_dict(value, place)
                               : value.is(Kind::kSequence) ? visit_sequence(value, place)
                                                           : visit_object(value, place);
    mark = holds_tensors ? Mark::kHoldsTensors : Mark::kHoldsNone;
    return holds_tensors;
  }

  bool visit_child(std::string_view key, PickleValue value, const Place& place) {
    const std::size_t length = path_.size();
    path_.append(length == 0 ? "" : "/").append(key);
    const bool holds_tensors = visit(value, place);
    path_.resize(length);
    return holds_tensors;
  }

  bool visit_dict(PickleValue dict, const Place& place) {
    spend(dict.size());
    const bool is_optimizer = has_parts(dict.find("param_groups"));
    StateDict own{.path = {}};
    bool holds_tensors = false;
    for (std::size_t i = 0; i < dict.size(); i += 2) {
      const PickleValue value = untagged(dict[i + 1]);
      const bool is_named = dict[i].is(Kind::kText);
      const std::string unnamed = dict[i].is(Kind::kInteger) ? std::to_string(dict[i].integer()) : "?";
      const std::string_view key = is_named ? dict[i].text() : unnamed;
      if (is_named && (is_tensor(value) || (stands_for_weight(key, value) && !form_of_module(value)))) {
        add_tensor(own, std::string(key), value);
        continue;
      }
      if (key.ends_with("_extra_state")) continue;  // a module's own data, which may be anything
      note_other(own, key, value);
      if (!has_parts(value)) continue;
      Place inner = place;
      inner.is_buried |= !is_named;
      inner.is_optimizer_state |= is_optimizer && (key == "state" || key == "param_groups");
      const bool found = visit_child(key, value, inner);
      if (place.depth == 1) {
        found_.top_level.push_back({dict[i].text(), found && !value.is(Kind::kDict), has_objects(value)});
      }
      holds_tensors |= found;
    }
    return keep(std::move(own), place) || holds_tensors;
  }

  bool has_objects(PickleValue value) {
    spend(value.size());
    const auto may_hold_weights = [](PickleValue part) {
      return part.is(Kind::kObject) && part.callee() != "torch.Size" && part.callee() != "torch.device";
    };
    bool found = may_hold_weights(value);
    for (std::size_t i = 0; i < value.size(); ++i) found |= may_hold_weights(value[i]);
    return found;
  }

  bool visit_sequence(PickleValue sequence, Place place) {
    spend(sequence.size());
    place.is_buried = true;
    bool holds_tensors = false;
    for (std::size_t i = 0; i < sequence.size(); ++i) {
      if (has_parts(sequence[i])) holds_tensors |= visit_child(std::to_string(i), sequence[i], place);
    }
    return holds_tensors;
  }

  bool visit_object(PickleValue object, Place place) {
    if (const auto form = form_of_module(object)) {
      StateDict module{.path = {}, .form = *form};
      collect_module(module, object, "", 0);
      place.is_optimizer_state |= has_parts(object.state().find("param_groups"));  // torch::save of an optimizer
      return keep(std::move(module), place);
    }
    place.is_buried = true;
    const bool in_arguments = visit(object.arguments(), place);
    return visit(object.state(), place) || in_arguments;
  }

  std::optional<Form> form_of_module(PickleValue value) {
    spend(value.state().size());
    if (is_script_object(value)) return Form::kScriptModule;
    const bool is_module =
        value.state().find("_parameters").is(Kind::kDict) && value.state().find("_modules").is(Kind::kDict);
    return is_module ? std::optional(Form::kPythonModule) : std::nullopt;
  }

  void collect_module(StateDict& into, PickleValue module, const std::string& prefix, std::size_t depth) {
    if (depth > kMostNesting) malformed("its modules nest deeper than ", kMostNesting, " levels, which is the limit");
    const PickleValue attributes = module.state();
    if (is_script_object(module)) return collect_members(into, attributes, prefix, depth);

    // Protocols 2 and 3 pickle a set as a call with a list.
    PickleValue listed = attributes.find("_non_persistent_buffers_set");
    if (listed.is(Kind::kObject)) listed = listed.arguments()[0];
    spend(listed.size());
    std::set<std::string_view> unsaved;
    for (std::size_t i = 0; i < listed.size(); ++i) unsaved.insert(listed[i].text());

    collect_members(into, attributes.find("_parameters"), prefix, depth);
    collect_members(into, attributes.find("_buffers"), prefix, depth, unsaved);
    collect_members(into, attributes.find("_modules"), prefix, depth);
  }

  void collect_members(StateDict& into, PickleValue members, const std::string& prefix, std::size_t depth,
                       const std::set<std::string_view>& unsaved = {}) {
    spend(members.size());
    for (std::size_t i = 0; i < members.size(); i += 2) {
      const std::string_view key = members[i].text();
      const PickleValue value = members[i + 1];
      if (unsaved.contains(key)) continue;
      // Python's three tables hold nothing but weights, modules and None.
      const bool is_weight = into.form == Form::kPythonModule ? value.is(Kind::kObject)
                                                              : is_tensor(value) || stands_for_weight(key, value);
      if (form_of_module(value)) {
        const std::string inner = std::string(prefix).append(key).append(".");
        spend_on_name(inner);
        collect_module(into, value, inner, depth + 1);
      } else if (is_weight) {
        add_tensor(into, std::string(prefix).append(key), value);
      } else if (into.form == Form::kScriptModule) {
        ++into.other_count;
      }
    }
  }

  void add_tensor(StateDict& dict, std::string name, PickleValue value) {
    if (++tensor_count_ > kMostTensors) {
      malformed("it names more than ", kMostTensors, " tensors, which is the limit");
    }
    spend_on_name(name);
    dict.tensors.emplace_back(std::move(name), value);
  }

  static void note_other(StateDict& dict, std::string_view name, PickleValue value) {
    if (++dict.other_count <= kMostOtherNames) dict.other_names.emplace_back(name);
    dict.holds_object |= value.is(Kind::kObject);
  }

  /// Returns whether it has any tensors.
  bool keep(StateDict dict, const Place& place) {
    if (dict.tensors.empty()) return false;
    spend_on_name(path_);
    for (const std::string& name : dict.other_names) spend_on_name(name);
    dict.path = path_;
    dict.is_buried = place.is_buried;
    dict.is_optimizer_state = place.is_optimizer_state;
    found_.all.push_back(std::move(dict));
    return true;
  }

  /// Containers can share their items, so a small pickle may stand for an endless tree.
  void spend(std::size_t steps) {
    if (steps >= steps_left_) malformed("its pickle repeats itself too often");
    steps_left_ -= steps + 1;
  }

  void spend_on_name(const std::string& name) {
    constexpr std::size_t kOverheadBytes = 32;
    name_bytes_ += name.size() + kOverheadBytes;
    if (name_bytes_ > kMostHeaderBytes) malformed("its names take more than ", kMostHeaderBytes, " bytes, the limit");
  }

  std::vector<Mark> marks_;
  std::size_t steps_left_;
  std::size_t name_bytes_ = 0;
  std::size_t tensor_count_ = 0;
  std::string path_;
  StateDicts found_;
};

}  // namespace

StateDicts find_state_dicts(const Pickle& pickle) { return Search(pickle).run(pickle.root()); }

bool is_only_weights(const StateDicts& dicts) {
  if (dicts.all.size() != 1 || !dicts.all[0].path.empty() || dicts.all[0].is_buried) return false;
  const StateDict& dict = dicts.all[0];
  if (dict.form == Form::kDict) return !dict.holds_object;
  // torch::save gives a module no other attributes. It names a lone tensor "0", and a scripted model has "training".
  return dict.form == Form::kScriptModule && dict.other_count == 0 && dict.tensors[0].first != "0";
}

}  // namespace heddle::checkpoint
