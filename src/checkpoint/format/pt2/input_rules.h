#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/format/pt2/expression.h"
#include "checkpoint/format/pt2/program.h"

namespace heddle::checkpoint::pt2 {

/// One leaf of `forward`'s arguments.
struct ArgumentLeaf {
  /// As in `batch.ids`.
  std::string name;
  /// Its place among the graph's inputs.
  std::size_t input;
  /// Null if the export has fixed its value. Otherwise it is within the program.
  const ValueForm* form;
};

/// The sizes for which a graph holds. It may compute nonsense from others, because Python took its branches for these.
class InputRules {
 public:
  explicit InputRules(const Program& program);

  [[nodiscard]] const std::vector<ArgumentLeaf>& leaves() const { return leaves_; }
  /// The program's conditions that use more than arithmetic, and so are not checked.
  [[nodiscard]] const std::vector<std::string>& unchecked() const { return unchecked_; }

  /// Takes each leaf's shape; a whole number stands for itself, and a fixed leaf has none. Returns a clause.
  [[nodiscard]] std::optional<std::string> problem_with(std::span<const Shape> shapes) const;

 private:
  using Values = std::vector<std::optional<std::int64_t>>;

  struct Dimension {
    std::size_t leaf;
    std::size_t index;
    /// Empty if its size is fixed.
    std::optional<Expression> formula;
  };
  struct Symbol {
    std::string name;
    Range range;
  };
  struct Guard {
    std::string text;
    Expression condition;
  };

  void name_leaves(const TreeSpec& tree, const std::string& name, const Program& program, std::size_t& input);
  void add_guards(const Program& program);
  [[nodiscard]] std::string name_of(const Dimension& dimension) const;
  [[nodiscard]] std::optional<std::string> problem_with(std::size_t position, Values& values,
                                                        std::vector<std::size_t>& sources) const;

  std::vector<ArgumentLeaf> leaves_;
  /// All of them, in order. A dimension's position here is its size's among the values, where the symbols follow.
  std::vector<Dimension> dimensions_;
  std::vector<Symbol> symbols_;
  std::vector<Guard> guards_;
  std::vector<std::string> unchecked_;
};

}  // namespace heddle::checkpoint::pt2
