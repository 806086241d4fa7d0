#include <ATen/ops/empty.h>
#include <heddle/detail/compiled_call.h>
#include <heddle/error.h>

#include <algorithm>
#include <bit>
#include <list>
#include <utility>

#include "base/exception_text.h"
#include "base/text.h"
#include "compat/operator_watch.h"
#include "config/overrides.h"
#include "graph/passes/dead_nodes.h"
#include "logging/count_flops.h"
#include "step/compile/gradients.h"
#include "step/compile/plan.h"
#include "step/compile/restart.h"

namespace heddle::detail {
namespace {

constexpr std::size_t kMostPlans = 32;
constexpr int kDropsBeforeNotice = 16;

/// Most captured numbers change at once or not at all.
bool is_recorded_at(std::uint64_t call) {
  constexpr std::uint64_t kLongestGap = 997;  // a prime, so that checks come to fall on a branch of any round period
  return call <= 4 || call % kLongestGap == 0 || (call < kLongestGap && std::has_single_bit(call));
}

}  // namespace

/// One compiled function's plans, and the choice between running one, recording, and running the function as written.
class Plans {
 public:
  Plans(std::shared_ptr<Runtime> job, bool strict, CallSite site)
      : job_(std::move(job)), strict_(strict), function_(Call{"The function compiled", site}.text()) {}

  std::optional<PlanOutcome> run(FlatTrees given, Rehearse rehearse) {
    // An enclosing recording, `recompute` and `count_flops` must see the function's own operators.
    if (is_off_ || OperatorTap::active() != nullptr || thread_has_key(kInterceptKey) || is_counting_flops())
      return std::nullopt;
    const compile::Arguments arguments(std::move(given.tensors));
    if (const char* cause = obstacle_before(arguments)) return as_written(cause);
    if (given.is_incomplete) return as_written("is given a struct with fields that its tensors() does not name");
    for (bool has_restarted = false;; has_restarted = true) {
      try {
        return pick_and_run(arguments, given.form, rehearse);
      } catch (const RowGatherer::OtherCounts&) {
        continue;  // the key now has the true counts
      } catch (...) {
        if (has_restarted) job_->row_gatherer.forget_gathers();
        throw;
      }
    }
  }

  [[nodiscard]] const Runtime& job() const { return *job_; }

  [[nodiscard]] std::string explain() const {
    if (is_off_) return "HEDDLE_COMPILE is 0, so the function runs as written.\n";
    if (last_) return last_->text();
    return last_cause_.empty() ? "There is no plan yet.\n"
                               : "The function runs as written, because it " + last_cause_ + ".\n";
  }

 private:
  struct Entry {
    std::string key;
    std::shared_ptr<const compile::Plan> plan = {};
    std::optional<std::string> obstacle = {};
    std::uint64_t calls = 0;
    bool has_thrown = false;
    /// Its last recording kept something that it had made.
    bool has_escaped = false;
  };

  [[nodiscard]] const char* obstacle_before(const compile::Arguments& arguments) const {
    if (rebinds_) return compile::kRebinds;
    if (job_->config.sharding.shards_parameters()) return "runs under fsdp";
    if (job_->mesh.tensor->size() > 1) return "runs under tensor parallelism";
    for (const at::Tensor& argument : arguments.tensors) {
      if (compile::is_unreadable(argument)) return "is given a tensor that is sparse, nested or sharded";
      if (argument.requires_grad() && job_->models.find(argument)) return "is given a parameter as an argument";
    }
    return nullptr;
  }

  void announce(const std::string& cause) {
    last_ = nullptr;
    last_cause_ = cause;
    if (strict_) throw UsageError(concat("[compile] ", function_, " cannot have a plan, because it ", cause, "."));
    if (!std::exchange(has_announced_obstacle_, true) && job_->placement.rank == 0)
      notice(concat(function_, " runs as written, because it ", cause, "."));
  }

  std::nullopt_t as_written(const std::string& cause) {
    announce(cause);
    return std::nullopt;
  }

  void note_drop() {
    if (++drops_ != kDropsBeforeNotice || job_->placement.rank != 0) return;
    notice(concat(function_, " is recorded again and again, which is slower than running it as written. Its arguments ",
                  "take more than ", kMostPlans,
                  " shapes or values, or a tensor or RunningMean that it captures is replaced between ",
                  "calls. Pad to a few shapes, and pass what changes as a tensor argument."));
  }

  std::shared_ptr<Entry> entry_for(std::string key) {
    const auto found = std::ranges::find_if(entries_, [&](const auto& entry) { return entry->key == key; });
    if (found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
      return entries_.front();
    }
    if (entries_.size() == kMostPlans) {
      entries_.pop_back();
      note_drop();
    }
    return entries_.emplace_front(std::make_shared<Entry>(Entry{std::move(key)}));
  }

  std::optional<PlanOutcome> pick_and_run(const compile::Arguments& arguments, const std::string& form,
                                          Rehearse rehearse) {
    const compile::JobView view(*job_);
    std::string key;
    key.reserve(entries_.empty() ? 0 : entries_.front()->key.size());
    key += form;
    for (const auto* places : {&arguments.gradient_at, &arguments.same_as})
      key.append(reinterpret_cast<const char*>(places->data()), places->size() * sizeof(std::size_t));
    view.append_key(arguments.tensors, key);

    const std::shared_ptr<Entry> entry = entry_for(std::move(key));
    if (entry->obstacle) return as_written(*entry->obstacle);
    auto inputs = entry->plan ? entry->plan->bind(arguments.tensors) : std::nullopt;
    if (entry->plan && !inputs) {
      *entry = {entry->key};
      note_drop();
    }
    if (is_recorded_at(++entry->calls) || !entry->plan) {
      inputs.reset();
      return record_and_run(*entry, view, arguments, form, rehearse);
    }
    last_ = entry->plan;
    return std::shared_ptr(entry->plan)->run(*std::move(inputs));  // NOLINT(bugprone-unchecked-optional-access)
  }

  std::optional<PlanOutcome> record_and_run(Entry& entry, const compile::JobView& view,
                                            const compile::Arguments& arguments, const std::string& form,
                                            Rehearse rehearse) {
    compile::DryRun dry = compile::record(view, arguments, form, rehearse,
                                          entry.plan ? entry.plan->generators() : std::span<const at::Generator>());
    graph::Recording& recording = dry.recording;
    const auto can_run_as_written = [&] {
      return dry.escaped.empty() || take_back_assignments(dry, compile::record(view, arguments, form, rehearse, {}));
    };
    if (dry.failure) {
      if (strict_ || !can_run_as_written()) std::rethrow_exception(dry.failure);
      // As written it will probably throw too, but perhaps only for this batch.
      if (!std::exchange(entry.has_thrown, true)) return std::nullopt;
      return as_written(entry.obstacle.emplace("throws while it is recorded: " + text_of(dry.failure)));
    }
    entry.has_thrown = false;
    if (const auto cause = compile::obstacle_to_restart(dry)) {
      recording.obstacle = recording.obstacle.value_or(*cause);
      recording.is_whole = false;
    }

    std::optional<graph::Runner> runner;
    if (recording.is_whole && (!recording.obstacle || !dry.escaped.empty())) {
      graph::remove_dead_nodes(recording.graph);
      runner.emplace(std::move(recording.graph));
      if (!repeats(view, arguments, dry, *runner)) runner.reset();
    }
    if (!runner) {
      entry.obstacle = recording.obstacle.value_or(
          "computes something without operators, as a kernel on raw pointers or torch::tensor of a vector does");
      if (can_run_as_written()) return as_written(*entry.obstacle);
      rebinds_ = true;
      throw UsageError(
          concat("[compile] ", function_, " cannot have a plan, because it ", *entry.obstacle,
                 ". It also assigns to a captured tensor, which its dry run has now advanced. Call it without "
                 "compile, or pass that tensor in and return the new value."));
    }
    if (!dry.escaped.empty()) return finish_call(entry, dry, compile::optimised(runner->graph(), pools_), arguments);

    std::vector<at::Tensor> inputs = dry.inputs(arguments.tensors);
    const auto plan = std::make_shared<compile::Plan>(std::move(dry), runner->graph());
    if (entry.plan) {
      try {
        entry.plan->require_same_as(*plan, function_);
      } catch (const UsageError&) {
        entry = {entry.key};  // a loop that goes on must not get the old plan
        throw;
      }
    }
    plan->prepare(runner->graph(), entry.plan.get(), pools_);
    entry.has_escaped = false;
    last_ = entry.plan = plan;
    return plan->run(std::move(inputs));
  }

  /// The function has assigned to variables, so it must not run again for this call. Its graph does the work instead,
  /// and gives those variables their true values. If it was only filling a cache, the next call can make a plan.
  PlanOutcome finish_call(Entry& entry, compile::DryRun& dry, const graph::Runner& runner,
                          const compile::Arguments& arguments) {
    entry.obstacle = dry.recording.obstacle;
    rebinds_ = dry.has_dropped_memory || std::exchange(entry.has_escaped, true);
    if (rebinds_ || entry.obstacle) announce(entry.obstacle.value_or(compile::kRebinds));
    std::vector<at::Tensor> outputs = runner.run(dry.inputs(arguments.tensors));
    for (std::size_t i = 0; i < dry.escaped.size(); ++i) whole_of(dry.escaped[i]).copy_(outputs[dry.results + i]);
    outputs.resize(dry.results);
    return {std::move(outputs), dry.skeleton};
  }

  std::shared_ptr<Runtime> job_;
  bool strict_;
  std::string function_;
  bool is_off_ = !read_switch("HEDDLE_COMPILE").value_or(true);
  DeviceGraphPools pools_{[this](const std::string& cause) {
    if (job_->placement.rank == 0) notice(concat(function_, " runs without device graphs, because ", cause, "."));
  }};
  /// The most recently used comes first.
  std::list<std::shared_ptr<Entry>> entries_;
  std::shared_ptr<const compile::Plan> last_;
  std::string last_cause_;
  int drops_ = 0;
  bool has_announced_obstacle_ = false;
  bool rebinds_ = false;
};

std::shared_ptr<Plans> make_plans(std::shared_ptr<Runtime> runtime, bool strict, CallSite site) {
  return std::make_shared<Plans>(std::move(runtime), strict, site);
}

std::optional<PlanOutcome> run_plan(Plans& plans, FlatTrees arguments, Rehearse rehearse) {
  const GeneratorScope draws(plans.job().generator);
  const auto warning_filter = plans.job().filter_warnings();
  return plans.run(std::move(arguments), rehearse);
}

std::string explain(const Plans& plans) { return plans.explain(); }

const at::Tensor& placeholder_tensor() {
  static const at::Tensor kEmpty = at::empty({0}, at::kLong);
  return kEmpty;
}

}  // namespace heddle::detail
