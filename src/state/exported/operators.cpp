#include "state/exported/operators.h"

#include <algorithm>
#include <optional>
#include <set>

namespace heddle::exported {
namespace {

constexpr std::string_view kOperatorPrefix = "torch.ops.";

std::optional<c10::OperatorHandle> find_operator(std::string_view target) {
  if (!target.starts_with(kOperatorPrefix)) return {};
  target.remove_prefix(kOperatorPrefix.size());
  if (std::ranges::count(target, '.') != 2) return {};
  const std::size_t first = target.find('.');
  const std::size_t second = target.rfind('.');
  const std::string_view overload = target.substr(second + 1);
  return c10::Dispatcher::singleton().findSchema(
      {concat(target.substr(0, first), "::", target.substr(first + 1, second - first - 1)),
       std::string(overload == "default" ? "" : overload)});
}

/// `from_file`, and whatever else takes a file's name, raw memory or another process.
bool reaches_beyond_tensors(const c10::FunctionSchema& schema) {
  const auto has = [](std::string_view text, std::initializer_list<std::string_view> parts) {
    return std::ranges::any_of(parts, [&](std::string_view part) { return text.find(part) != std::string::npos; });
  };
  if (has(schema.getNamespace().value_or(""), {"c10d", "symm_mem", "debugprims", "inductor", "profiler"})) return true;
  return schema.name() == "aten::_print" || std::ranges::any_of(schema.arguments(), [&](const c10::Argument& formal) {
           const std::string type = formal.type()->str();
           return has(type, {"Storage", "__torch__"}) ||
                  (type.starts_with("str") && has(formal.name(), {"file", "path", "dir", "url"}));
         });
}

struct Lookup {
  void add(const pt2::Graph& graph) {
    for (const pt2::Node& node : graph.nodes) {
      for (const auto& [name, argument] : node.inputs) {
        if (const auto* region = argument.as<std::shared_ptr<const pt2::Graph>>()) add(**region);
      }
      const std::string& target = node.target;
      if (found.contains(target) || target == kGradRegion || target == kAutocastRegion || target == kCond) continue;
      if (const auto op = find_operator(target)) {
        found.emplace(target, *op);
        if (reaches_beyond_tensors(op->schema())) refused.insert(target);
      } else if (pt2::function_named(target) == nullptr) {
        unknown.insert(target);
      }
    }
  }

  Operators found;
  std::set<std::string> unknown;
  std::set<std::string> refused;
};

std::string first_few(const std::set<std::string>& targets) {
  constexpr std::size_t kMostListed = 20;
  return join_first(targets, kMostListed);
}

}  // namespace

Operators look_up_operators(const pt2::Program& program) {
  Lookup lookup;
  lookup.add(program.graph);
  if (!lookup.refused.empty()) {
    throw CheckpointError(concat("it calls ", first_few(lookup.refused),
                                 ". An archive may only compute on tensors, and not reach files or other processes"));
  }
  if (!lookup.unknown.empty()) {
    const bool is_python = std::ranges::any_of(lookup.unknown, [](const std::string& target) {
      return !target.starts_with(kOperatorPrefix) || target.starts_with("torch.ops.higher_order.");
    });
    throw CheckpointError(concat(
        "it calls ", first_few(lookup.unknown), ", which this program lacks. ",
        is_python
            ? "Write that part of the model with plain operators"
            : "Link the library that registers a custom operator, or use a LibTorch as new as the export's PyTorch"));
  }
  return std::move(lookup.found);
}

std::string target_of(const c10::FunctionSchema& schema) {
  std::string name = schema.name();
  name.replace(name.find("::"), 2, ".");
  return concat(kOperatorPrefix, name, ".", schema.overload_name().empty() ? "default" : schema.overload_name());
}

}  // namespace heddle::exported
