#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "graph/runner.h"
#include "state/exported/module_tree.h"
#include "state/exported/operators.h"
#include "state/exported/writes.h"

namespace heddle::exported {

/// A program whose operators and modules have been looked up.
struct Resolved {
  Resolved(pt2::Program source, const std::vector<std::string>& recomputed_classes);
  Resolved(const Resolved&) = delete;
  Resolved& operator=(const Resolved&) = delete;
  ~Resolved() = default;

  pt2::Program program;
  Operators operators;
  Writes writes;
  ModuleTree modules;
  /// For each of the program's calls: its module, and the outermost call around it that is recomputed.
  std::vector<std::size_t> module_of_call;
  std::vector<std::optional<std::size_t>> recomputed_call;
};

/// What a graph shows of the modes, which Python chose in branches that the file does not have.
struct ModeFindings {
  /// Whether any operator that has a mode, such as dropout, was exported in that mode.
  bool has_training = false;
  bool has_evaluation = false;
  /// Random draws and writes to buffers, in modules that are in evaluation mode.
  std::set<std::string> left_on = {};
};

/// Its inputs are the program's. Its outputs are the result's leaves, and then the new values of `updated`.
struct Lowered {
  graph::Runner runner;
  std::vector<std::size_t> updated;
  ModeFindings modes;
};

/// Throws `Damaged` if a node does not fit its operator.
Lowered lower(const Resolved& resolved, const Setting& setting);

}  // namespace heddle::exported
