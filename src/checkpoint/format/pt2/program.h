#pragma once

#include <complex>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <variant>
#include <vector>

#include "checkpoint/format/contents.h"
#include "checkpoint/format/pt2/arithmetic.h"
#include "checkpoint/format/pt2/schema.h"

/// An archive's `model.json`, as plain data. Names of values and of operators are not looked up yet.
namespace heddle::checkpoint::pt2 {

inline constexpr std::size_t kMostProgramBytes = std::size_t{512} << 20;
inline constexpr std::size_t kMostNodes = std::size_t{1} << 20;
inline constexpr std::size_t kMostNameBytes = 1024;

struct Graph;

/// A tensor or a number that is known only when the graph runs.
struct Reference {
  std::string name;
  bool is_tensor;
};
struct Device {
  std::string type;
};
struct StridedLayout {};

struct Argument {
  using List = std::vector<Argument>;

  std::variant<std::monostate, Reference, Number, std::complex<double>, std::string, const Dtype*, Device,
               StridedLayout, MemoryFormat, List, std::shared_ptr<const Graph>>
      value = {};

  /// Null if it holds something else.
  template <class T>
  [[nodiscard]] const T* as() const {
    return std::get_if<T>(&value);
  }
  [[nodiscard]] bool is_none() const { return as<std::monostate>() != nullptr; }
  /// Those of a list, or else itself.
  [[nodiscard]] std::span<const Argument> items() const { return as<List>() ? *as<List>() : std::span(this, 1); }
};

/// One call of a module's `forward` in Python.
struct ModuleCall {
  std::optional<std::size_t> caller;
  std::string path;
  /// Without its package.
  std::string class_name;
};

struct Node {
  std::string target;
  std::vector<std::pair<std::string, Argument>> inputs;
  std::vector<Argument> outputs;
  /// The innermost, among the program's. The nodes that the export itself adds have none.
  std::optional<std::size_t> call = {};
};

/// A number, or a formula in SymPy's notation.
using Size = std::variant<std::int64_t, std::string>;

struct ValueForm {
  /// Null for a number, which then stands in `sizes`.
  const Dtype* dtype;
  std::vector<Size> sizes;
};

struct Graph {
  std::vector<Argument> inputs;
  std::vector<Node> nodes;
  std::vector<Argument> outputs;
  /// Of tensors and of whole numbers.
  std::unordered_map<std::string, ValueForm> forms;
};

/// How Python nests a call's values.
struct TreeSpec {
  enum class Kind : std::uint8_t { kLeaf, kTuple, kList, kDict };

  Kind kind = Kind::kLeaf;
  std::vector<std::string> keys = {};
  std::vector<TreeSpec> children = {};
};

struct Input {
  /// A buffer that is not persistent counts as a constant, as no state dict has it.
  enum class Role : std::uint8_t { kParameter, kBuffer, kConstant, kArgument };

  Role role;
  /// In the model, or empty for an argument.
  std::string name;
};

struct Range {
  std::optional<std::int64_t> least;
  std::optional<std::int64_t> most;
};

struct Program {
  Graph graph;
  /// One for each of the graph's.
  std::vector<Input> inputs;
  /// For each of the graph's outputs, the input whose new value it is. The others are the result's leaves.
  std::vector<std::optional<std::size_t>> updates;
  /// A dict of `forward`'s arguments, positional ones first.
  TreeSpec arguments;
  TreeSpec result;
  /// The paths of all modules, in Python's order.
  std::vector<std::string> modules;
  std::vector<ModuleCall> calls;
  std::map<std::string, Range> ranges;
  /// Conditions on the inputs' sizes, in Python.
  std::vector<std::string> guards;
  /// "cpu", unless it was exported on an accelerator.
  std::string device = "cpu";
  /// By `run_decompositions`, which keeps what a graph computes, but not all that training needs.
  bool is_decomposed = false;
  /// Empty, or a clause for errors, which says that the schema is newer than the ones that Heddle knows.
  std::string newer_schema;
};

Program parse_program(std::string_view json);
/// By the schema's number. Throws if Heddle lacks it.
const Dtype& dtype_numbered(std::int64_t number);

/// Calls `visit` with each reference in an argument, in lists too.
template <class Visit>
void for_each_reference(const Argument& argument, const Visit& visit) {
  if (const auto* reference = argument.as<Reference>()) visit(*reference);
  if (const auto* list = argument.as<Argument::List>()) {
    for (const Argument& item : *list) for_each_reference(item, visit);
  }
}

}  // namespace heddle::checkpoint::pt2
