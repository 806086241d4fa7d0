#include "step/compile/dry_run.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <utility>

#include "compat/generators.h"
#include "compat/released_storage.h"
#include "precision/weight_casts.h"
#include "step/compile/gradients.h"
#include "step/compile/trace.h"

namespace heddle::compile {
namespace {

/// Records the flags and gradients that the function has given its arguments.
void record_effects_on(const Arguments& real, std::span<const at::Tensor> stand_ins, graph::Recorder& recorder) {
  for (std::size_t i = 0; i < real.gradient_at.size(); ++i) {
    const at::Tensor& argument = stand_ins[i];
    if (!graph::Layout::of(real.tensors[i], 0).fits(argument) || !recorder.is_local(argument))
      recorder.refuse("gives an argument another shape or other memory");
    if (!argument.is_leaf()) continue;  // it has been changed in place
    const at::Tensor& gradient = argument.grad();
    const bool keeps_gradient =
        real.gradient_at[i] > 0 ? gradient.is_same(stand_ins[real.gradient_at[i]]) : !gradient.defined();
    if (keeps_gradient && argument.requires_grad() == real.tensors[i].requires_grad()) continue;
    if (!real.tensors[i].is_leaf()) recorder.refuse("sends a gradient into the autograd graph of an argument");
    const auto set = [on = argument.requires_grad()](graph::Invocation& call) {
      call.arguments[0].requires_grad_(on).mutable_grad() = call.arguments[1];
    };
    recorder.call({"set an argument's gradient", set}, {argument, gradient});
  }
}

void note_outcome(const JobView& view, const graph::Recording& recording, std::span<const at::Tensor> stand_ins,
                  graph::Evidence& evidence) {
  note_gradients(view.parameters(), evidence);
  for (std::size_t i = 0; i < stand_ins.size(); ++i) {
    if (recording.writes_argument[i]) evidence.note(stand_ins[i]);
  }
}

void run_function(const JobView& view, const Arguments& arguments, const std::string& form, detail::Rehearse rehearse,
                  std::span<const at::Generator> generators, DryRun& dry) {
  const GradientStandIns gradients(view.parameters());
  const std::vector<at::Tensor> stand_ins = arguments.stand_ins();
  const std::span given = std::span(stand_ins).first(arguments.gradient_at.size());
  {
    graph::Recorder recorder(dry.recording, stand_ins, generators);
    Trace trace(view, recorder);
    detail::Rehearsal rehearsal = rehearse(given);
    if (rehearsal.arguments.form != form ||
        !std::ranges::equal(rehearsal.arguments.tensors, given, {}, identity_of, identity_of))
      recorder.refuse("assigns to an argument, instead of returning the new value");
    if (!trace.has_run_backward() && std::ranges::any_of(rehearsal.result.tensors, &at::Tensor::requires_grad))
      recorder.refuse("returns a tensor with an autograd graph; use torch::NoGradGuard, or call fabric.backward in it");
    if (rehearsal.result.is_incomplete)
      recorder.refuse("returns a struct with fields that its tensors() does not name");
    trace.finish();
    record_effects_on(arguments, stand_ins, recorder);
    recorder.finish(rehearsal.result.tensors);
    dry.results = rehearsal.result.tensors.size();
    dry.result_form = std::move(rehearsal.result.form);
    dry.skeleton = std::move(rehearsal.skeleton);
  }
  note_outcome(view, dry.recording, stand_ins, dry.recording.evidence);
}

/// LibTorch makes tensors of some numbers without calling an operator, so they look like captures that were dropped.
bool is_number(const graph::Recording& recording, std::size_t index) {
  const c10::Storage& storage = recording.undo_log.storage(index);
  return recording.captures[index].layout().sizes.empty() && storage && storage.device().is_cpu() &&
         !is_borrowed(storage) && !recording.undo_log.is_written(index);
}

void put_back(DryRun& dry) {
  graph::Recording& recording = dry.recording;
  const auto object = [&](const char* cause) { recording.obstacle = recording.obstacle.value_or(cause); };
  for (graph::Capture& capture : recording.captures) {
    if (!capture.settle_holders()) continue;
    object(kRebinds);
    recording.is_whole = false;
  }
  for (const graph::LocalMemory& made : recording.made) {
    c10::Storage storage = made.storage.lock();
    if (!storage || storage.nbytes() == 0) continue;
    const auto bytes = static_cast<std::int64_t>(storage.nbytes());
    recording.graph.outputs.push_back({made.value, graph::Layout{at::kByte, {bytes}, {1}, -made.origin}});
    dry.escaped.push_back(std::move(storage));
  }
  const std::size_t first_capture = recording.graph.inputs.size() - recording.captures.size();
  for (std::size_t index = 0; index < recording.captures.size(); ++index) {
    const bool could_be_number = is_number(recording, index);
    if (!recording.undo_log.adopt_if_dropped(index)) continue;
    const graph::Capture& capture = recording.captures[index];
    if (could_be_number) {
      recording.graph.values[recording.graph.inputs[first_capture + index]].constant =
          capture.layout().tensor_on(recording.undo_log.storage(index), capture.origin());
      continue;
    }
    dry.has_dropped_memory = true;
    recording.is_whole = recording.is_whole && recording.undo_log.storage(index);
    object(dry.escaped.empty() ? "uses a tensor that no operator made and that does not last, as from from_blob"
                               : kRebinds);
  }
  if (recording.undo_log.undo(recording.evidence)) return;
  object("writes to a tensor through a raw pointer");
  recording.is_whole = false;
}

}  // namespace

Arguments::Arguments(std::vector<at::Tensor> given) : tensors(std::move(given)), gradient_at(tensors.size()) {
  ska::flat_hash_map<TensorId, std::size_t> first_place;
  for (std::size_t i = 0; i < gradient_at.size(); ++i) {
    same_as.push_back(first_place.emplace(identity_of(tensors[i]), i).first->second);
    if (!tensors[i].requires_grad() || !tensors[i].is_leaf() || !tensors[i].grad().defined()) continue;
    gradient_at[i] = tensors.size();
    tensors.push_back(tensors[i].grad());
  }
}

std::vector<at::Tensor> Arguments::stand_ins() const {
  std::vector<at::Tensor> copies(tensors.size());
  std::ranges::transform(tensors, copies.begin(), graph::exact_copy);
  for (std::size_t i = 0; i < gradient_at.size(); ++i) {
    copies[i] = copies[same_as[i]];
    if (tensors[i].requires_grad()) copies[i].requires_grad_();
    if (gradient_at[i] > 0) copies[i].mutable_grad() = copies[gradient_at[i]];
  }
  return copies;
}

std::vector<at::Tensor> DryRun::inputs(std::vector<at::Tensor> arguments) const {
  for (std::size_t index = 0; index < recording.captures.size(); ++index) {
    const graph::Capture& capture = recording.captures[index];
    arguments.push_back(capture.layout().tensor_on(recording.undo_log.storage(index), capture.origin()));
  }
  return arguments;
}

DryRun record(const JobView& view, const Arguments& arguments, const std::string& form, detail::Rehearse rehearse,
              std::span<const at::Generator> generators) {
  std::vector<at::Generator> followed(generators.begin(), generators.end());
  for (const c10::Device device : {c10::Device(at::kCPU), view.job().device})
    followed.push_back(default_generator(device));
  DryRun dry;
  // A cast that autocast has kept would look like a captured tensor before the run, and like an escaped one after it.
  forget_weight_casts();
  try {
    run_function(view, arguments, form, rehearse, followed, dry);
  } catch (...) {
    if (!dry.recording.obstacle) dry.failure = std::current_exception();
    dry.recording.is_whole = false;
  }
  forget_weight_casts();
  put_back(dry);
  return dry;
}

bool take_back_assignments(const DryRun& first, const DryRun& second) {
  // The function only filled a cache.
  if (second.escaped.empty()) return true;
  // Where the second run read what the first had left, the first read the variable's old value.
  const auto& before = first.recording;
  const auto& after = second.recording;
  const bool runs_match =
      first.escaped.size() == second.escaped.size() && before.captures.size() == after.captures.size();
  for (std::size_t index = 0; index < after.captures.size(); ++index) {
    const auto left = std::ranges::find(first.escaped, storage_of(after.undo_log.storage(index)),
                                        [](const c10::Storage& storage) { return storage_of(storage); });
    if (left == first.escaped.end()) continue;
    if (!runs_match || !before.undo_log.storage(index)) return false;
    const c10::Storage& now = second.escaped[left - first.escaped.begin()];
    const graph::Capture& old = before.captures[index];
    const at::Tensor old_value = old.layout().tensor_on(before.undo_log.storage(index), old.origin());
    const graph::Capture& variable = after.captures[index];
    if (now.nbytes() != left->nbytes() || !variable.layout().has_shape_of(old_value)) return false;
    variable.layout().tensor_on(now, variable.origin()).copy_(old_value);
  }
  return true;
}

bool repeats(const JobView& view, const Arguments& arguments, const DryRun& first, const graph::Runner& runner) {
  graph::Evidence evidence;
  bool has_run = false;
  try {
    const GradientStandIns gradients(view.parameters());
    const std::vector<at::Tensor> stand_ins = arguments.stand_ins();
    const std::vector<at::Tensor> outputs = runner.run(first.inputs(stand_ins), &evidence);
    for (const at::Tensor& output : std::span(outputs).first(first.results)) evidence.note(output);
    note_outcome(view, first.recording, stand_ins, evidence);
    has_run = true;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): an operator has met what a raw write left out
  }
  first.recording.undo_log.undo(evidence);
  return has_run && evidence.agrees_with(first.recording.evidence);
}

}  // namespace heddle::compile
