#include "step/compile/trace.h"

#include <ATen/ops/ones.h>

#include <bit>
#include <list>

#include "base/describe.h"
#include "base/text.h"
#include "compat/gradient_hook.h"
#include "compat/gradient_transform.h"
#include "graph/text.h"
#include "step/backward.h"
#include "step/clip.h"
#include "step/compile/gradients.h"

namespace heddle::compile {
namespace {

thread_local Trace* active_trace = nullptr;

bool is_same_window(const at::Tensor& first, const at::Tensor& second) {
  if (!first.defined() || !second.defined()) return first.defined() == second.defined();
  return is_plain(first) && is_plain(second) && first.is_alias_of(second) &&
         graph::Layout::of(first, 0) == graph::Layout::of(second, 0);
}

}  // namespace

Trace::Trace(const JobView& view, graph::Recorder& recorder)
    : view_(view), recorder_(recorder), first_flags_(view.flags()) {
  expose_gradients();
  active_trace = this;
  // A plan that reset them only at its next routine would keep the old gradients during forward. Looking before every
  // operator would take quadratic time.
  recorder_.before_operator = [this] {
    if (std::has_single_bit(++operators_)) record_resets();
  };
}

Trace::~Trace() {
  active_trace = nullptr;
  recorder_.before_operator = nullptr;
  view_.set_flags(first_flags_);
}

Trace* Trace::of(const detail::Runtime& job) {
  if (graph::Recorder::active() == nullptr) return nullptr;
  if (active_trace == nullptr || &active_trace->view_.job() != &job) refuse_if_recorded("trains with another Fabric");
  return active_trace;
}

std::vector<Parameter*> Trace::parameters() const { return {view_.parameters().begin(), view_.parameters().end()}; }

void Trace::expose_gradients() {
  recorded_.clear();
  for (Parameter* parameter : view_.parameters()) {
    const at::Tensor& gradient = parameter->tensor.grad();
    if (is_opaque(gradient)) {
      recorder_.add_opaque(gradient, zero_gradient(*parameter),
                           "reads a gradient that is sharded or sparse, or that only another rank may have");
    } else if (gradient.defined()) {
      recorder_.call(read_gradient(*parameter));
    }
    recorded_.push_back(gradient);
  }
}

void Trace::record_resets() {
  std::vector<Parameter*> reset;
  for (std::size_t i = 0; i < recorded_.size(); ++i) {
    if (!recorded_[i].defined() || view_.parameters()[i]->tensor.grad().defined()) continue;
    recorded_[i].reset();
    reset.push_back(view_.parameters()[i]);
  }
  if (!reset.empty()) recorder_.call(reset_gradients(std::move(reset)));
}

void Trace::record_changed_gradients() {
  operators_ = 0;
  record_resets();
  for (std::size_t i = 0; i < recorded_.size(); ++i) {
    Parameter& parameter = *view_.parameters()[i];
    if (is_same_window(parameter.tensor.grad(), recorded_[i])) continue;
    recorded_[i] = parameter.tensor.grad();
    recorder_.call(assign_gradient(parameter), {recorded_[i]});
  }
}

void Trace::run_autograd(const at::Tensor& loss, bool retain_graph) {
  detail::Runtime& job = view_.job();
  const NoAutocastGuard no_autocast;
  const auto run = [&](const at::Tensor& seed) {
    // These come after the loss scale's, and leave autograd nothing to accumulate.
    std::list<GradientTransform> takers;
    std::list<MutedGradientHook> muted;
    for (Parameter* parameter : view_.parameters()) {
      if (!parameter->tensor.requires_grad()) continue;
      muted.emplace_back(parameter->tensor);
      takers.emplace_back(accumulator_of(parameter->tensor), [&, parameter](const at::Tensor& gradient) {
        recorder_.call(accumulate_gradient(*parameter, job.config.sharding.shards_gradients()), {gradient});
        return at::Tensor();
      });
    }
    loss.backward(seed, retain_graph);
  };
  const LossScaler* scaler = job.verdict.scaler();
  scaler != nullptr ? scaler->backward(loss, job.models.parameters(), run) : run({});
}

void Trace::backward(const at::Tensor& loss, BackwardOptions options, CallSite site) {
  detail::Runtime& job = view_.job();
  require_scalar_loss(loss);
  record_changed_gradients();
  has_run_backward_ = true;
  for (const GraphLeaf& leaf : loss.requires_grad() ? leaves_of(loss) : std::vector<GraphLeaf>()) {
    if (!job.models.find(leaf.tensor) && !recorder_.is_local(leaf.tensor))
      recorder_.refuse(concat("gives a gradient to a tensor ", describe(leaf.tensor), " that is in no set-up model"));
  }
  const bool has_graph = loss.requires_grad();
  const auto run = [&job, has_graph, due = parameters_in_backward_order(loss), options, site](graph::Invocation& call) {
    const auto turn = job.take_turn();
    run_backward(job, call.arguments[0], {has_graph, [&] { return due; }, call.run_body}, options, site);
  };
  const bool sharded = job.config.sharding.shards_gradients();
  const bool from_others = job.mesh.data->size() > 1 && (options.sync || sharded);
  const auto stand_in = [all = parameters(), sharded, from_others](graph::Invocation& call) {
    call.run_body();
    renew_stand_ins(all, sharded, from_others);
  };
  recorder_.call({options.sync ? "fabric.backward" : "fabric.backward without sync", run, stand_in}, {loss}, [&] {
    if (has_graph) run_autograd(loss, options.retain_graph);
  });
  expose_gradients();
}

at::Tensor Trace::clip(const torch::optim::Optimizer& optimizer, const ClipOptions& options, CallSite site) {
  detail::Runtime& job = view_.job();
  record_changed_gradients();
  OptimizedSet set(job.models, job.device);
  set.refresh(optimizer);
  std::vector<const Parameter*> clipped;
  std::string numbers;
  c10::ScalarType dtype = at::kFloat;
  for (const auto& parameter : set.parameters()) {
    clipped.push_back(parameter.get());
    numbers += " #" + std::to_string(parameter->number);
    dtype = c10::promoteTypes(dtype, c10::toRealValueType(parameter->tensor.scalar_type()));
  }
  const at::TensorOptions of_norm = at::device(set.gradient_device()).dtype(dtype);
  const auto run = [&job, clipped, options, site, of_norm](graph::Invocation& call) {
    std::vector<at::Tensor> tensors;
    tensors.reserve(clipped.size());
    for (const Parameter* parameter : clipped) tensors.push_back(parameter->tensor);
    OptimizedSet parameters(job.models, job.device);
    parameters.refresh(tensors);
    call.results = {run_clip(job, parameters, options, site).to(of_norm)};
  };
  const std::string name = concat("fabric.clip_gradients of", numbers, " to ", options.max_norm ? "norm " : "value ",
                                  graph::text_of_number(options.max_norm.value_or(options.max_value.value_or(0))),
                                  ", order ", graph::text_of_number(options.norm_type));
  return recorder_.call({name, run, [of_norm](graph::Invocation& call) { call.results = {at::ones({}, of_norm)}; }})[0];
}

void Trace::step(torch::optim::Optimizer& optimizer, std::int64_t number) {
  record_changed_gradients();
  recorder_.call({concat("optimizer #", number, ".step"),
                  [&optimizer](graph::Invocation& /*call*/) { optimizer.step(); },
                  [all = parameters()](graph::Invocation& call) { note_gradients(all, *call.evidence); }});
}

void Trace::finish() {
  record_changed_gradients();
  const JobView::Flags flags = view_.flags();
  if (flags == first_flags_) return;
  recorder_.call({"set train and requires_grad to " + join(flags, ""),
                  [&job = view_.job(), flags](graph::Invocation& /*call*/) { JobView(job).set_flags(flags); }});
}

}  // namespace heddle::compile
