#pragma once

#include <heddle/detail/compiled_call.h>

#include <optional>
#include <string>
#include <vector>

#include "device/device_graph.h"
#include "step/compile/dry_run.h"

namespace heddle::compile {

graph::Runner optimised(graph::Graph recorded, DeviceGraphPools& pools);

/// A recording that has been checked, ready to run.
class Plan {
 public:
  /// `recorded` is the dry run's graph. It cannot run before `prepare`.
  Plan(DryRun dry, const graph::Graph& recorded);
  /// Optimises `recorded`, unless an `earlier` plan that is the same has done so. That one may be null.
  void prepare(const graph::Graph& recorded, const Plan* earlier, DeviceGraphPools& pools);

  /// The graph's inputs. Empty if the program has dropped or rebound something that the plan uses.
  [[nodiscard]] std::optional<std::vector<at::Tensor>> bind(std::span<const at::Tensor> arguments) const;
  /// If it throws `RowGatherer::OtherCounts`, it has put back what it had written and drawn.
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

  std::shared_ptr<const graph::Runner> runner_;
  // As recorded.
  std::vector<std::string> lines_;
  std::vector<graph::Value> values_;
  std::int64_t operators_;
  std::vector<bool> writes_argument_;
  std::optional<std::vector<std::size_t>> written_before_restart_;
  std::vector<Captured> captured_;
  std::vector<at::Generator> generators_;
  std::vector<std::weak_ptr<void>> owners_;
  std::string result_form_;
  std::shared_ptr<const void> skeleton_;
};

}  // namespace heddle::compile
