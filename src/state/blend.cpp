#include "state/blend.h"

#include <ATen/ops/_foreach_lerp.h>
#include <ATen/ops/where.h>
#include <c10/core/InferenceMode.h>
#include <heddle/error.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "base/hash.h"
#include "base/text.h"
#include "checkpoint/whole_tensors.h"
#include "compat/released_storage.h"
#include "compat/storage.h"
#include "graph/text.h"
#include "state/parameter_shard.h"

namespace heddle {
namespace {

/// The tensors of one name in the two models.
struct WeightPair {
  std::string name;
  at::Tensor from;
  at::Tensor to;
  bool is_buffer;
  checkpoint::LocalShard source = {};
  checkpoint::LocalShard target = {};
};

bool is_in_parts(const torch::nn::Module* model, const Mesh& mesh) {
  const bool may_be_sharded = mesh.scheduler->units().has_ever_had_units();
  return model != nullptr && std::ranges::any_of(model->parameters(), [&](const at::Tensor& tensor) {
           const Parameter* parameter = Parameter::of(tensor);
           return parameter != nullptr && (may_be_sharded || parameter->divided);
         });
}

bool is_whole(const checkpoint::LocalShard& shard) { return !shard.sharded && !shard.divided; }

/// In the order of their names, which is the same on every rank.
std::vector<WeightPair> pair_weights(const torch::nn::Module* from, const torch::nn::Module* to, const char* caller) {
  if (from == nullptr || to == nullptr)
    throw UsageError(concat("[", caller, "] A model is empty: its holder or pointer is null."));
  std::map<std::string, WeightPair> by_name;
  for (const bool buffers : {false, true}) {
    for (const auto& item : buffers ? from->named_buffers() : from->named_parameters())
      by_name[item.key()].from = *item;
    for (const auto& item : buffers ? to->named_buffers() : to->named_parameters()) {
      by_name[item.key()].to = *item;
      by_name[item.key()].is_buffer = buffers;
    }
  }
  std::vector<WeightPair> pairs;
  std::vector<std::string> problems;
  for (auto& [name, pair] : by_name) {
    if (!pair.from.defined() || !pair.to.defined()) {
      problems.push_back(concat("only the ", pair.from.defined() ? "source" : "target", " has ", name));
      continue;
    }
    if (!is_plain(pair.from) || !is_plain(pair.to))
      throw CheckpointError(concat("[", caller, "] \"", name, "\" is not a dense tensor. Register its to_dense()."));
    pair.name = name;
    pair.source = shard_of(pair.from);
    pair.target = shard_of(pair.to);
    if (pair.source.shape != pair.target.shape) {
      problems.push_back(concat(name, " is ", checkpoint::text_of(pair.source.shape), " and ",
                                checkpoint::text_of(pair.target.shape)));
    }
    pairs.push_back(std::move(pair));
  }
  if (!problems.empty()) throw UsageError(concat("[", caller, "] The models differ: ", join(problems, "; "), "."));
  return pairs;
}

/// The same for weights that are tied, whether by registering one tensor twice or by `set_data`.
auto window_of_weight(const at::Tensor& tensor) {
  return std::tuple(storage_of(tensor), tensor.storage_offset(), tensor.numel());
}

/// A blend, unlike a copy, must not be made twice.
void keep_tied_weights_once(std::vector<WeightPair>& pairs) {
  std::map<decltype(window_of_weight({})), std::size_t> first_with;
  std::vector<WeightPair> kept;
  for (WeightPair& pair : pairs) {
    const auto [entry, is_new] = first_with.emplace(window_of_weight(pair.to), kept.size());
    if (is_new || pair.to.numel() == 0) {
      kept.push_back(std::move(pair));
    } else if (const WeightPair& first = kept[entry->second];
               window_of_weight(first.from) != window_of_weight(pair.from)) {
      throw UsageError(concat("[blend_weights] \"", first.name, "\" and \"", pair.name, "\" are tied in the target, ",
                              "but not in the source. Tie them in both models, or in neither."));
    }
  }
  pairs = std::move(kept);
}

/// Whether every rank holds the same elements of the two.
bool are_cut_alike(const WeightPair& pair) {
  if (pair.source.sharded != pair.target.sharded || pair.source.divided != pair.target.divided) return false;
  const Parameter& from = *Parameter::of(pair.from);
  const Parameter& to = *Parameter::of(pair.to);
  if (from.divided && from.divided->dim != to.divided->dim) return false;
  return !pair.source.sharded || (from.offset == to.offset && from.strides == to.strides &&
                                  from.bucket->shard_elements() == to.bucket->shard_elements());
}

bool needs_gather(const WeightPair& pair) { return !is_whole(pair.source) && !are_cut_alike(pair); }

/// Moves tensors towards others. Those on the job's accelerator wait for `finish`, and then share kernels.
class Blender {
 public:
  Blender(double fraction, c10::Device device) : fraction_(fraction), device_(device) {}

  /// `from` is the whole source.
  void blend_from_whole(const WeightPair& pair, const at::Tensor& from, bool can_wait) {
    // The tensor itself, rather than its data, so that a plan notices when the program rebinds it.
    if (is_whole(pair.target)) return blend(pair.to, from, pair.is_buffer, can_wait);
    for (const checkpoint::Part& part : pair.target.parts)
      blend(part.values, checkpoint::box_in(from, part), pair.is_buffer, can_wait);
  }

  void blend(const at::Tensor& to, const at::Tensor& from, bool is_buffer, bool can_wait) {
    std::optional<c10::InferenceMode> writable;
    if (to.is_inference()) writable.emplace();
    if (fraction_ == 1 || !(to.is_floating_point() || to.is_complex())) {
      to.copy_(from);
      return;
    }
    const at::Tensor end = from.to(to.device(), to.scalar_type());
    if (is_buffer) {  // a mask's infinities would turn into NaN
      to.copy_(at::where((end - to).isfinite(), to.lerp(end, fraction_), end));
    } else if (can_wait && !writable && end.is_same(from) && to.device() == device_ && !device_.is_cpu()) {
      targets_.push_back(to);
      sources_.push_back(from);
    } else {
      to.lerp_(end, fraction_);
    }
  }

  void finish() const {
    if (!targets_.empty()) at::_foreach_lerp_(targets_, sources_, fraction_);
  }

 private:
  double fraction_;
  c10::Device device_;
  std::vector<at::Tensor> targets_;
  std::vector<at::Tensor> sources_;
};

/// Returns whether the ranks would gather the same tensors. One that has given a target new data holds all of it.
bool agree_on_blend(Group& shards, const std::vector<WeightPair>& pairs, const Call& call) {
  // No rank changes its shards while another may still gather them, and none may leave its own out.
  if (shards.size() == 1 || std::ranges::none_of(pairs, [](const WeightPair& pair) { return pair.target.sharded; }))
    return true;
  std::uint64_t gathers = 0;
  for (const WeightPair& pair : pairs) gathers = mix(gathers, needs_gather(pair) ? 2 : 1);
  const std::vector<Facts> all = shards.agreement().agree(call, {static_cast<std::int64_t>(gathers)});
  return std::ranges::count(all, all.front()) == std::ssize(all);
}

void blend_pairs(const detail::Runtime& job, const std::vector<WeightPair>& pairs, double fraction, const Call& call) {
  for (const WeightPair& pair : pairs) require_cut_for(job.mesh, pair.source, call);
  const at::NoGradGuard no_grad;
  const auto is_gathered = [are_alike = agree_on_blend(*job.mesh.shard, pairs, call)](const WeightPair& pair) {
    return are_alike ? needs_gather(pair) : !is_whole(pair.source);
  };
  std::vector<const checkpoint::LocalShard*> to_gather;
  for (const WeightPair& pair : pairs) {
    if (is_gathered(pair)) to_gather.push_back(&pair.source);
  }
  checkpoint::WholeTensors wholes(job.mesh, std::move(to_gather), call);
  Blender blender(fraction, job.device);
  for (const WeightPair& pair : pairs) {
    if (is_gathered(pair)) {
      blender.blend_from_whole(pair, wholes.next(), /*can_wait=*/false);  // or all of the model would be held at once
    } else if (is_whole(pair.source)) {
      blender.blend_from_whole(pair, pair.from, /*can_wait=*/true);
    } else {
      for (std::size_t i = 0; i < pair.target.parts.size(); ++i)
        blender.blend(pair.target.parts[i].values, pair.source.parts.at(i).values, pair.is_buffer, /*can_wait=*/true);
    }
  }
  blender.finish();
  for (const WeightPair& pair : pairs) {
    if (!pair.is_buffer) note_assigned(pair.to);
  }
}

/// The distance from 1 to the next number of a 16-bit dtype, and 0 for any other.
double spacing_of(c10::ScalarType dtype) { return dtype == at::kBFloat16 ? 0x1p-7 : dtype == at::kHalf ? 0x1p-10 : 0; }

void warn_of_poor_blends(detail::Runtime& job, const std::vector<WeightPair>& pairs, double fraction, CallSite site) {
  if (job.placement.rank != 0) return;
  for (const WeightPair& pair : pairs) {
    if (fraction > 0 && fraction < spacing_of(pair.target.dtype) && !job.has_warned_of_rounded_blend.exchange(true)) {
      notice(concat(Call{"blend_weights", site}.text(), " moves \"", pair.name, "\" by ", fraction, ", most of which ",
                    pair.target.dtype, " rounds away. Blend into a plain fp32 model, or less often by more."));
    }
    if (pair.target.sharded && job.mesh.shard->size() > 1 && needs_gather(pair) &&
        !job.has_warned_of_gathered_blend.exchange(true)) {
      notice(concat(Call{"blend_weights", site}.text(), " gathers \"", pair.name, "\" at every call, because the two ",
                    "models are sharded differently. Set them up with the same options, and freeze the same ",
                    "parameters in both until after setup."));
    }
  }
}

}  // namespace

void copy_model_weights(detail::Runtime& job, const torch::nn::Module* from, const torch::nn::Module* to,
                        CallSite site) {
  // Between whole models the copy is local, and any thread may make it.
  const bool may_communicate = is_in_parts(from, job.mesh) || is_in_parts(to, job.mesh);
  const ThreadGate::Collective turn(may_communicate ? job.mesh.world->gate() : nullptr);
  blend_pairs(job, pair_weights(from, to, "copy_weights"), 1, {"copy_weights", site});
}

void blend_model_weights(detail::Runtime& job, const torch::nn::Module* from, const torch::nn::Module* to,
                         double fraction, CallSite site) {
  if (!(fraction >= 0 && fraction <= 1)) {
    throw UsageError(concat("[blend_weights] The fraction must be from 0 to 1, but it is ", fraction,
                            ". For an average with a decay, pass 1 - decay."));
  }
  // Between whole models the blend is only operators, which a plan records like any others.
  std::optional<ThreadGate::Collective> turn;
  if (is_in_parts(from, job.mesh) || is_in_parts(to, job.mesh)) turn.emplace(job.mesh.world->gate());
  std::vector<WeightPair> pairs = pair_weights(from, to, "blend_weights");
  keep_tied_weights_once(pairs);
  warn_of_poor_blends(job, pairs, fraction, site);
  blend_pairs(job, pairs, fraction, {"blend_weights by " + graph::text_of_number(fraction), site});
}

}  // namespace heddle
