#pragma once

#include <heddle/detail/compiled_call.h>

#include <optional>
#include <string>
#include <vector>

#include "step/compile/dry_run.h"

namespace heddle::compile {

/// A recording that has been checked, ready to run.
class Plan {
 public:
  /// `runner` has the dry run's graph.
  Plan(DryRun dry, graph::Runner runner);

  /// The graph's inputs. Empty if the program has dropped or rebound something that the plan uses.
  [[nodiscard]] std::optional<std::vector<at::Tensor>> bind(std::vector<at::Tensor> arguments) const;
  [[nodiscard]] detail::PlanOutcome run(std::vector<at::Tensor> inputs) const;

  /// Throws a `UsageError` that shows the first difference, if there is one.
  void require_same_as(const Plan& later, const std::string& function) const;
  [[nodiscard]] std::span<const at::Generator> generators() const { return generators_; }
  [[nodiscard]] std::string text() const;

 private:
  struct Captured {
    graph::Capture capture;
    bool is_written;
    /// Its value is in the graph.
    bool is_constant;
  };

  graph::Runner runner_;
  std::vector<std::string> lines_;
  std::vector<bool> writes_argument_;
  std::vector<Captured> captured_;
  std::vector<at::Generator> generators_;
  std::vector<std::weak_ptr<void>> owners_;
  std::string result_form_;
  std::shared_ptr<const void> skeleton_;
};

}  // namespace heddle::compile
