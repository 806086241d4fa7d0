#include "state/exported/tracing.h"

#include <ATen/ops/rand.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <heddle/error.h>

#include <algorithm>

#include "compat/generators.h"
#include "compat/released_storage.h"
#include "graph/evidence.h"
#include "graph/runner.h"
#include "parallel/recompute/side_effects.h"
#include "parallel/sync_batch_norm.h"

namespace heddle::exported {
namespace {

using Tensors = std::vector<at::Tensor>;

[[noreturn]] void throw_untraceable(const std::string& cause) {
  throw UsageError(concat("[export_model] The model cannot be recorded, because it ", cause, ". Nothing was written."));
}

Tensors tensors_in(const detail::Tree& tree) {
  Tensors tensors;
  detail::map_tensors(tree, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

Tensors copies_of(const Tensors& tensors) {
  Tensors copies;
  for (const at::Tensor& tensor : tensors) copies.push_back(tensor.detach().clone(at::MemoryFormat::Contiguous));
  return copies;
}

/// Other values that are probably valid too: real ones move a little, and whole ones change places.
Tensors varied(const Tensors& samples, bool reals, bool wholes) {
  const at::Generator generator = make_cpu_generator(0);
  Tensors others = copies_of(samples);
  for (at::Tensor& tensor : others) {
    if (tensor.is_floating_point() && reals) {
      const at::Tensor noise = at::rand(tensor.sizes(), generator, at::kFloat).to(tensor.device());
      tensor = ((0.75 * tensor.to(at::kFloat)) + (0.25 * noise)).to(tensor.scalar_type());
    } else if (!tensor.is_floating_point() && wholes && tensor.numel() > 1) {
      tensor = tensor.cpu().roll(1).to(tensor.device());
    }
  }
  return others;
}

/// A forward pass of the model alone, as it would run without the job.
class PlainPass {
 public:
  explicit PlainPass(const detail::Runtime& job) : scope_(job) { exchange_batch_norm_group(nullptr); }

  [[nodiscard]] detail::Tree run(const detail::ExportCall& call, Tensors inputs) const {
    for (at::Tensor& input : inputs) input = scope_.cast_input(input);
    detail::Tree result =
        detail::map_tensors(call.run(inputs), [&](const at::Tensor& output) { return scope_.cast_output(output); });
    scope_.finish();
    return result;
  }

 private:
  c10::InferenceMode with_gradients_{false};
  detail::ForwardScope scope_;
  NoAutocastGuard no_autocast_;
};

/// The model's results for the first kind of other values that it accepts, which become `inputs`.
graph::Evidence results_for_others(const detail::Runtime& job, const detail::ExportCall& call, const Tensors& samples,
                                   const SideEffects& effects, Tensors& inputs) {
  for (int changes = 2;; --changes) {
    inputs = varied(samples, changes > 0, changes > 1);
    effects.restore();
    try {
      graph::Evidence evidence;
      for (const at::Tensor& output : tensors_in(PlainPass(job).run(call, copies_of(inputs)))) evidence.note(output);
      return evidence;
    } catch (const CommunicationError&) {
      throw;
    } catch (const std::exception&) {
      if (changes == 0) throw;
    }
  }
}

void require_same_results(const detail::Runtime& job, const detail::ExportCall& call, const TracedCall& traced,
                          std::span<const at::Tensor> weights, const SideEffects& effects) {
  Tensors inputs;
  const graph::Evidence expected = results_for_others(job, call, traced.samples, effects, inputs);
  effects.restore();
  inputs.insert(inputs.end(), weights.begin(), weights.end());
  for (const at::Tensor& constant : traced.traced.constants) inputs.push_back(constant.clone());
  graph::Evidence found;
  bool agrees = false;
  try {
    const PlainPass pass(job);
    for (const at::Tensor& output : graph::Runner(traced.traced.graph).run(std::move(inputs), &found))
      found.note(output);
    agrees = found.agrees_with(expected);
  } catch (const CommunicationError&) {
    throw;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): an operator has met what a raw write left out
  }
  if (agrees) return;
  throw_untraceable(
      "gave other results than its operators do. It may use raw pointers, make a shape that depends on data, or keep "
      "state in a member that it assigns to");
}

}  // namespace

TracedCall trace_call(const detail::Runtime& job, const detail::ExportCall& call, std::span<const at::Tensor> weights) {
  const c10::InferenceMode ordinary_tensors(false);
  TracedCall traced{.traced = {}, .samples = copies_of(tensors_in(call.arguments)), .result = {}};
  const Tensors buffers = call.model.buffers();
  Tensors old_data(buffers.size());
  std::ranges::transform(buffers, old_data.begin(), &at::Tensor::variable_data);
  SideEffects effects;
  const auto is_rebound = [&](std::size_t i) { return storage_of(buffers[i]) != storage_of(old_data[i]); };
  const auto put_back = c10::make_scope_exit([&] {
    effects.restore();
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      if (is_rebound(i)) buffers[i].set_data(old_data[i]);
    }
  });
  effects.record([&] {
    const Tensors inputs = copies_of(traced.samples);
    const PlainPass pass(job);
    graph::Tracer tracer(traced.traced, inputs, weights);
    const detail::Tree result = pass.run(call, inputs);
    tracer.finish(tensors_in(result));
    traced.result = detail::map_tensors(result, [](const at::Tensor& output) { return output.detach(); });
  });
  if (traced.traced.obstacle) throw_untraceable(*traced.traced.obstacle);
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (is_rebound(i)) throw_untraceable("gives a buffer new data. Write to it in place, as with copy_");
  }
  require_same_results(job, call, traced, weights, effects);
  return traced;
}

}  // namespace heddle::exported
