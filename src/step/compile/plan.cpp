#include "step/compile/plan.h"

#include <heddle/error.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "graph/passes/passes.h"
#include "graph/text.h"
#include "step/compile/restart.h"

namespace heddle::compile {

graph::Runner optimised(graph::Graph recorded, DeviceGraphPools& pools) {
  graph::optimise(recorded, pools);
  return graph::Runner(std::move(recorded));
}

Plan::Plan(DryRun dry, const graph::Graph& recorded)
    : lines_(graph::lines_of(recorded)),
      values_(recorded.values),
      operators_(std::ranges::count_if(recorded.nodes, [](const graph::Node& node) { return node.op.has_value(); })),
      writes_argument_(std::move(dry.recording.writes_argument)),
      written_before_restart_(inputs_written_before_restart(recorded)),
      generators_(std::move(dry.recording.generators)),
      owners_(std::move(dry.recording.owners)),
      result_form_(std::move(dry.result_form)),
      skeleton_(std::move(dry.skeleton)) {
  for (std::size_t index = 0; index < dry.recording.captures.size(); ++index) {
    const graph::Value& value = recorded.values[recorded.inputs[writes_argument_.size() + index]];
    captured_.push_back(
        {std::move(dry.recording.captures[index]), dry.recording.undo_log.is_written(index), value.constant.defined()});
  }
}

void Plan::prepare(const graph::Graph& recorded, const Plan* earlier, DeviceGraphPools& pools) {
  // The lines leave out where values lie.
  const auto is_alike = [](const graph::Value& own, const graph::Value& theirs) {
    return own.layout == theirs.layout && own.device == theirs.device &&
           own.constant.defined() == theirs.constant.defined();
  };
  runner_ = earlier != nullptr && std::ranges::equal(values_, earlier->values_, is_alike)
                ? earlier->runner_
                : std::make_shared<const graph::Runner>(optimised(recorded, pools));
}

std::optional<std::vector<at::Tensor>> Plan::bind(std::span<const at::Tensor> arguments) const {
  if (std::ranges::any_of(owners_, &std::weak_ptr<void>::expired)) return std::nullopt;
  std::vector<at::Tensor> inputs;
  inputs.reserve(arguments.size() + captured_.size());
  inputs.assign(arguments.begin(), arguments.end());
  for (const Captured& each : captured_) {
    inputs.push_back(each.is_constant ? at::Tensor() : each.capture.find(runner_->needs_only_address(inputs.size())));
    if (!each.is_constant && !inputs.back().defined()) return std::nullopt;
  }
  return inputs;
}

detail::PlanOutcome Plan::run(std::vector<at::Tensor> inputs) const {
  // So that backward through an older graph notices, as it would after the function itself.
  for (std::size_t i = 0; i < writes_argument_.size(); ++i) {
    if (writes_argument_[i] && !inputs[i].is_inference()) bump_version(inputs[i]);
  }
  for (const Captured& each : captured_) {
    if (each.is_written) each.capture.bump_versions();
  }
  graph::UndoLog before;
  if (written_before_restart_) {
    for (std::size_t i = 0; i < written_before_restart_->size(); ++i) {
      before.add(inputs[(*written_before_restart_)[i]].storage());
      before.before_write(i, at::kByte);
    }
    for (const at::Generator& generator : generators_) before.add(generator);
  }
  try {
    return {runner_->run(std::move(inputs)), skeleton_};
  } catch (const RowGatherer::OtherCounts&) {
    graph::Evidence unused;
    before.undo(unused);
    throw;
  }
}

void Plan::require_same_as(const Plan& later, const std::string& function) const {
  const auto refuse = [&](const auto&... parts) {
    throw UsageError(
        concat("[compile] ", function, " has changed since it was recorded: ", parts...,
               "\nA plan fixes captured numbers and branches, so recent calls may have used the old one. Pass "
               "what changes as a tensor argument, or update a captured tensor in place."));
  };
  // The first line lists the captures, so any other says more.
  const auto [before, now] =
      std::mismatch(lines_.begin() + 1, lines_.end(), later.lines_.begin() + 1, later.lines_.end());
  if (before != lines_.end() && now != later.lines_.end()) refuse("it ran\n  ", *before, "\nand now runs\n  ", *now);
  for (std::size_t index = 0; index < captured_.size(); ++index) {
    const Captured& own = captured_[index];
    if (own.is_constant) continue;
    if (index < later.captured_.size() && own.capture.storage() == later.captured_[index].capture.storage() &&
        own.capture.origin() == later.captured_[index].capture.origin())
      continue;
    const graph::Layout& layout = own.capture.layout();
    refuse("it now captures another tensor ", layout.dtype, c10::IntArrayRef(layout.sizes), ".");
  }
  const auto object_of = [](const std::weak_ptr<void>& owner) { return owner.lock(); };
  if (!std::ranges::equal(owners_, later.owners_, {}, object_of, object_of))
    refuse("it now calls another scheduler or RunningMean.");
  if (generators_ != later.generators_) refuse("it now draws from another generator.");
  if (result_form_ != later.result_form_) refuse("its result now has other numbers, strings or lengths.");
}

std::string Plan::text() const {
  const std::vector<std::string> optimised = graph::lines_of(runner_->graph());
  return concat("It was recorded as:\n", join(lines_, "\n"),
                optimised == lines_ ? "" : "\n\nIt runs as:\n" + join(optimised, "\n"), "\n", operators_,
                " operators were recorded. The plan has ", runner_->graph().nodes.size(),
                " nodes, whose results take at most ", runner_->peak_bytes(), " bytes at a time.\n");
}

}  // namespace heddle::compile
