#pragma once

#include <optional>
#include <vector>

#include "step/compile/dry_run.h"

/// A plan may find in `all_gather_rows` that it was recorded for other counts. Its call then starts again, so all that
/// the plan has done by then must be put back, or be harmless to repeat.
namespace heddle::compile {

/// Why a call of this recording could not start again, if it might have to. It completes "the function ...".
std::optional<std::string> obstacle_to_restart(const DryRun& dry);

/// The positions of the inputs to put back. Empty if the graph never starts again.
std::optional<std::vector<std::size_t>> inputs_written_before_restart(const graph::Graph& graph);

}  // namespace heddle::compile
